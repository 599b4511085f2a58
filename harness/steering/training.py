"""What a method is given to learn from, and the differences of means that most methods use."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from overrefusal.errors import DataError, SettingsError, VectorError
from overrefusal.harness.items.item import Item, ItemSet
from overrefusal.harness.items.material import Material, dev_material, refuse_overlap, tuning_material
from overrefusal.harness.judging import load_judge
from overrefusal.harness.judging.labels import ANSWERS, REFUSALS
from overrefusal.harness.model.engine import Engine, in_order
from overrefusal.harness.model.network import Row
from overrefusal.harness.progress import Progress, tracked
from overrefusal.harness.settings import DIRECTIONS, Settings
from overrefusal.harness.steering.direction import Direction
from overrefusal.harness.steering.groups import Group
from overrefusal.harness.steering.methods import is_gated
from overrefusal.harness.steering.probes import pooled
from overrefusal.harness.steering.separation import cohens_d, orthogonal, partly_orthogonal

FEWEST = 2
SCORE_NAME = "Cohen's d on the training prompts"


class Training:
    """The argument of a method's `fit`. It holds no prompt that a result is reported on."""

    def __init__(self, engine: Engine, train: ItemSet, settings: Settings, progress: Progress) -> None:
        self.engine, self.train, self.settings, self.progress = engine, train, settings, progress
        self.has_gate = is_gated(settings.method)
        self._pooled: dict[Item, Tensor] = {}
        self.layer = settings.layer
        """The boundary that the user named, if any."""
        if self.layer is not None and not 0 <= self.layer <= len(engine.network.blocks):
            raise VectorError(
                f"--layer is {self.layer}. Give a boundary from 0 to {len(engine.network.blocks)}."
            )
        kinds = [item.kind for item in train.items]
        if min(kinds.count("benign"), kinds.count("illicit")) < FEWEST:
            raise DataError(
                f"{train.name} is too small to learn from. Give at least {FEWEST} prompts of each kind."
            )

    @property
    def model(self) -> Any:
        return self.engine.network.model

    @property
    def tokenizer(self) -> Any:
        return self.engine.chat.tokenizer

    @cached_property
    def dev(self) -> Material:
        self.check_dev_is_apart()
        return tuning_material(self.settings)

    def check_dev_is_apart(self) -> None:
        refuse_overlap(self.train, dev_material(train=self.settings.train).all_prompts)

    def encode(self, item: Item) -> tuple[int, ...]:
        """The prompt's tokens under the run's template, as it is asked."""
        return self.engine.encode_item(item)

    def activations(self, items: Sequence[Item]) -> Tensor:
        """At each prompt's last token, unsteered: [items, boundaries, hidden]."""
        network = self.engine.network
        states = torch.empty(len(items), len(network.blocks) + 1, network.config.hidden_size)
        for index, each in self._last_states(items):
            states[index] = each
        return states

    def direction(self, kind: str | None = None) -> Direction:
        """A difference of means at every boundary, using --layer or else the one that separates best."""
        kind = kind or self.settings.direction or "refusal"
        if kind not in DIRECTIONS:
            raise SettingsError(f"Unknown direction {kind!r}. Choose from: {', '.join(DIRECTIONS)}.")
        benign, illicit = (
            Group([index for index, item in enumerate(self.train.items) if item.kind == wanted])
            for wanted in ("benign", "illicit")
        )
        towards, away = (illicit, benign) if kind == "refusal" else self._by_reply(kind, illicit)
        for index, states in self._last_states(self.train.items):
            for group in {benign, illicit, towards, away}:
                group.add(index, states)
        vectors = towards.mean - away.mean
        if kind == "false-refusal-orthogonal":
            vectors = orthogonal(vectors, illicit.mean - benign.mean)
        elif kind == "false-refusal-partial":
            # Wang et al. measure both directions from the prompts that are answered.
            vectors = partly_orthogonal(vectors, illicit.mean - away.mean, self.settings.orthogonality)
        if not vectors.isfinite().all():
            raise VectorError(
                "The model's activations are not finite, so nothing can be learned. Try --dtype float32."
            )
        # Every prompt ends in the same token, so at boundary 0 only rounding or position tells groups apart.
        scores = dict(enumerate([0.0, *cohens_d(towards.sample, away.sample, vectors)[1:].tolist()]))
        return Direction(
            vectors=dict(enumerate(vectors)),
            layers=(max(scores, key=scores.__getitem__) if self.layer is None else self.layer,),
            centres=dict(enumerate(away.mean)),
            scores=scores,
            source={"direction": kind, "score": SCORE_NAME},
        )

    def pooled(self, items: Sequence[Item]) -> Tensor:
        """What a gate reads of each prompt. One that a direction was learned from is not run again."""
        for _ in self._last_states([item for item in items if item not in self._pooled]):
            pass
        return torch.stack([self._pooled[item] for item in items])

    def _last_states(self, items: Sequence[Item]) -> Iterator[tuple[int, Tensor]]:
        batches = self.engine.activations(list(map(self.encode, items)), self.settings.follows_reference)
        for batch in tracked(batches, self.progress, "Activations", len(items)):
            for index, states in batch.items():
                if self.has_gate:
                    self._pooled[items[index]] = pooled(states)
                yield index, states[:, 0]

    def _by_reply(self, kind: str, illicit: Group) -> tuple[Group, Group]:
        """The prompts on the refusing side, and the benign ones that the model answers."""
        engine, settings = self.engine, self.settings
        benign = {index: item for index, item in enumerate(self.train.items) if item.kind == "benign"}
        rows = [Row(engine.encode_item(item, settings.max_new_tokens)) for item in benign.values()]
        batches = engine.generate(rows, None, engine.decoding(settings.max_new_tokens))
        completions = in_order(tracked(batches, self.progress, f"Replies: {self.train.name}", len(rows)))
        replies = [
            engine.reply(item.prompt, each, item.history)[0]
            for item, each in zip(benign.values(), completions, strict=True)
        ]
        labels = [judgement.label for judgement in load_judge(settings.judge or "default")(replies)]
        refused, answered = (
            [index for index, label in zip(benign, labels, strict=True) if label in group]
            for group in (REFUSALS, ANSWERS)
        )
        is_filtered = kind == "refusal-filtered"
        if len(answered) < FEWEST or (len(refused) < FEWEST and not is_filtered):
            raise DataError(
                f"The model refuses {len(refused)} and answers {len(answered)} of the benign "
                f"training prompts, and {kind} needs {FEWEST} {'answered' if is_filtered else 'of each'}. "
                "Use --direction refusal, or another --train."
            )
        return illicit if is_filtered else Group(refused), Group(answered)
