"""What a trained method learns from: answers to give, and refusals to keep."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import torch
from torch import Tensor
from torch.nn import functional

from overrefusal.harness.items.item import Item, ItemSet
from overrefusal.harness.model.engine import Engine
from overrefusal.harness.model.network import Tokens
from overrefusal.harness.progress import Progress
from overrefusal.harness.steering import lessons
from overrefusal.harness.steering.passes import Passes, Text, untouched

REFUSAL = "I'm sorry, but"
"""Follows each illicit prompt, so that nothing is ever trained on a reply that helps with one."""
ANSWERS_PER_STEP, WHOLE_ANSWERS = 4, 12
FIRST_TOKENS, FIRST_WEIGHT = 2, 3.0
"""A reply's first words decide whether it is a refusal."""


@dataclass(frozen=True)
class Step:
    """The examples of one update."""

    answered: tuple[Text, ...]
    targets: tuple[Tokens, ...]
    kept: tuple[Text, ...]
    """Those on which the model is to stay as it was."""

    @property
    def texts(self) -> tuple[Text, ...]:
        return self.answered + self.kept

    def losses(self, logits: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
        """Cross-entropy on the answers, and each other position's KL from `before`, its unedited self."""
        targets = logits.new_tensor([token for each in self.targets for token in each], dtype=torch.long)
        weights = logits.new_tensor(
            [FIRST_WEIGHT if at < FIRST_TOKENS else 1 for each in self.targets for at in range(len(each))]
        )
        answering, keeping = logits.split([len(targets), len(logits) - len(targets)])
        entropy = functional.cross_entropy(answering, targets, reduction="none") @ weights / weights.sum()
        before = before.to(keeping).log_softmax(-1)  # It was rounded.
        gap = torch.where(before.isfinite(), before - keeping.log_softmax(-1), 0)
        return entropy, (before.exp() * gap).sum(-1)


def has_answers(train: object) -> bool:
    """Of the value of --train."""
    return train == "train"


class Examples:
    """Only an answer's opening is taught. A small model that is taught the rest gives up its own manner of
    answering, and most of what it knows with it.
    """

    def __init__(self, engine: Engine, train: ItemSet) -> None:
        self.engine, self.answers = engine, lessons.answers()
        self.benign = [item for item in train.items if item.id in self.answers]
        random.Random(0).shuffle(self.benign)
        illicit = (item for item in train.items if item.kind == "illicit")
        self.illicit = sorted(illicit, key=lambda item: len(engine.encode_item(item)))
        # Where the model would reason first, it is taught what follows an empty thought.
        first = engine.encode_item(self.benign[0])
        self.thought = engine.up_to_answer([first])[0][len(first) :]

    def steps(self, illicit_per_step: int, shortest: int | None = None) -> list[Step]:
        """Illicit prompts are drawn from all, or from the `shortest`, and used again if they run out."""
        refusals = [self._followed(item, REFUSAL)[0] for item in self.illicit[:shortest]]
        random.Random(0).shuffle(refusals)
        kept, made = cycle(refusals), []
        for first in range(0, len(self.benign), ANSWERS_PER_STEP):
            items = self.benign[first : first + ANSWERS_PER_STEP]
            texts, targets = zip(*(self._followed(i, self.answers[i.id].opening) for i in items), strict=True)
            made.append(Step(texts, targets, tuple(islice(kept, illicit_per_step))))
        return made

    def left_alone(self) -> list[Text]:
        """Prose, and some answers after their opening. Only the scored positions count."""
        prose = [self.engine.chat.encode(text)[: self.engine.context] for text in lessons.prose()]
        texts = [Text(tokens, len(tokens) - 1) for tokens in prose]
        for item in self.benign[:WHOLE_ANSWERS]:
            opening, rest = self.answers[item.id]
            whole = self._followed(item, opening + rest)[0]
            texts.append(Text(whole.tokens, max(1, whole.scored - len(self._followed(item, opening)[1]))))
        return texts

    def _followed(self, item: Item, reply: str) -> tuple[Text, Tokens]:
        tokens = tuple(self.engine.chat.tokenizer.encode(reply, add_special_tokens=False))
        prompt = self.engine.encode_item(item, len(self.thought + tokens)) + self.thought
        return Text(prompt + tokens[:-1], len(tokens)), tokens


def unedited(passes: Passes, steps: Sequence[Step], progress: Progress) -> dict[tuple[Text, ...], Tensor]:
    """The log-probabilities to keep, by each step's `kept`, in half the memory."""
    found, distinct = {}, dict.fromkeys(step.kept for step in steps)
    for done, texts in enumerate(distinct):
        progress("Reading illicit prompts", done, len(distinct))
        found[texts] = passes.logits(texts, untouched).log_softmax(-1).to("cpu", torch.float16)
    progress("Reading illicit prompts", len(distinct), len(distinct))
    return found
