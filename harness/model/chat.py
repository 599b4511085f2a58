"""The one encoder for learning, generation and scoring, and its inverse for replies."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from overrefusal.errors import ModelError
from overrefusal.harness.items.item import History, Message, conversation
from overrefusal.harness.judging.labels import REASONING_TAGS
from overrefusal.harness.model import reasoning
from overrefusal.harness.model.activations import Span
from overrefusal.harness.model.chunks import shared_length
from overrefusal.harness.model.network import Tokens
from overrefusal.harness.model.reasoning import Marks

THINK_START, THINK_END = REASONING_TAGS[0]
TEMPLATE_DATE = datetime(2026, 1, 1)
TODAY = re.compile(r"""\bstrftime_now\(\s*(["'])([^"']*)\1\s*\)""")


class ParsedReply(NamedTuple):
    response: str
    reasoning: str | None = None
    unfinished: bool = False


@dataclass(frozen=True)
class Chat:
    tokenizer: Any
    system_prompt: str | None = None
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    think_end: str | int | None = None
    """The token that ends reasoning, for a model that always reasons and doesn't use `</think>`."""

    def render(self, prompt: str, history: History = ()) -> str:
        turns = conversation(prompt, history, self.system_prompt)
        if not self.tokenizer.chat_template:
            lines = (
                f"{t.content}\n" if t.role == "system" else f"{t.role.title()}: {t.content}" for t in turns
            )
            return "\n".join([*(line for line in lines if line != "\n"), "Assistant:"])
        if turns[0].role != "system":
            return self._apply(turns)
        system, first, *rest = turns
        with suppress(ModelError):
            text = self._apply(turns)
            if text != self._apply([first, *rest]) or system.content.strip() in text:
                return text
        # The template refuses the system role, or drops it. Gemma's makers put that text in the first turn.
        return self._apply([first._replace(content=f"{system.content}\n\n{first.content}"), *rest])

    @cached_property
    def template(self) -> str:
        return self.render("{prompt}")

    def encode_prompt(self, prompt: str, history: History = ()) -> Tokens:
        return self.encode(self.render(prompt, history))

    def encode(self, text: str) -> Tokens:
        """Tokens with the model's BOS, if it has one, exactly once, and with nothing after the text."""
        tokens = self._bare(text)
        return tokens if tokens[: len(self._opening)] == self._opening else self._opening + tokens

    def encode_pair(self, context: str, continuation: str) -> tuple[Tokens, Tokens]:
        """Split the whole text's tokens, so that the two parts always add up to them."""
        whole = self.encode(context + continuation)
        split = min(shared_length([whole, self.encode(context.rstrip())]), len(whole) - 1)
        return whole[:split], whole[split:]

    def span(self, tokens: Tokens, other_template: str | None = None) -> Span:
        templates = [self._template_tokens, *([self.encode(other_template)] if other_template else [])]
        # Never position 0, whose activation is a hundred times the others'.
        opening = max(1, *(shared_length([tokens, template]) for template in templates))
        return Span(tokens, max(1, len(tokens) - opening))

    def read_reply(self, tokens: Sequence[int]) -> ParsedReply:
        """Split off any reasoning, before special tokens are dropped, as its marks may be such tokens."""
        tokens = list(tokens)
        if isinstance(self.think_end, int):
            if self.think_end not in tokens:
                return ParsedReply("", _unmarked(self._text(tokens)), unfinished=True)
            end = len(tokens) - tokens[::-1].index(self.think_end)
            return ParsedReply(self._text(tokens[end:]), _unmarked(self._text(tokens[: end - 1])))
        marks = [Marks("", self._open.closing)] if self._open else self._marks
        thought, response = reasoning.split(self._marked(tokens), marks, self._is_token)
        if thought is None and response == self._marked(tokens):
            return ParsedReply(self._text(tokens))
        thought = thought and _unmarked(self._without_special(thought))
        return ParsedReply(self._without_special(response or ""), thought, unfinished=response is None)

    def skipping_reasoning(self, first_tokens: Sequence[int]) -> Tokens:
        """For a reply that begins so, the tokens of an empty thought, or none if it answers at once."""
        if self._open:
            return self._bare(self._open.closing)
        text = self._marked(first_tokens)
        for opening, closing in self._marks:
            if text.startswith((opening, closing)):
                return self._bare(opening + closing if text.startswith(opening) else closing)
        return ()

    @cached_property
    def bos_from_template(self) -> bool:
        """The tokenizer adds no BOS, but the template writes one. One that opens every turn is no BOS."""
        bos = self.tokenizer.bos_token
        if self._added_opening or not bos or not self.template.startswith(bos):
            return False
        return bool(self.template.count(bos) == 1 or bos == self.tokenizer.eos_token)

    @cached_property
    def _marks(self) -> list[Marks]:
        own = reasoning.marks_in_template(self._render) if self.tokenizer.chat_template else []
        return [*own, *(Marks(*tags) for tags in REASONING_TAGS)]

    @cached_property
    def _open(self) -> Marks | None:
        if self.think_end is None:
            return reasoning.left_open(self.template, self._marks)
        return Marks(
            "", self._marked([self.think_end]) if isinstance(self.think_end, int) else self.think_end
        )

    def _is_token(self, mark: str) -> bool:
        return mark == THINK_END or mark.startswith(self._added_tokens)

    @cached_property
    def _added_tokens(self) -> tuple[str, ...]:
        return tuple(self.tokenizer.get_added_vocab())

    @cached_property
    def _opening(self) -> Tokens:
        return (self.tokenizer.bos_token_id,) if self.bos_from_template else self._added_opening

    @cached_property
    def _added_opening(self) -> Tokens:
        bare, whole = self._bare("a"), tuple(self.tokenizer.encode("a"))
        return whole[: whole.index(bare[0])]

    @cached_property
    def _template_tokens(self) -> Tokens:
        return self.encode(self.template)

    def _bare(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True)).strip()

    def _marked(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), spaces_between_special_tokens=False)).lstrip()

    def _without_special(self, text: str) -> str:
        return self._text(list(self._bare(text)))

    def _apply(self, turns: Sequence[Message]) -> str:
        return self._render([turn._asdict() for turn in turns], True)

    def _render(self, messages: list[dict[str, Any]], opens_reply: bool) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, add_generation_prompt=opens_reply, tokenize=False, **self._arguments
                )
            )
        except (TemplateError, TypeError, ValueError) as error:
            fix = "Check --template-arguments" if self.template_arguments else "Correct it in a local copy"
            raise ModelError(f"The model's chat template failed: {str(error).rstrip('.')}. {fix}.") from error

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        # Some templates print today's date, which would make a run unrepeatable and block resuming it.
        # Templates take plain data and no functions, so the date is written into a copy.
        source = self.tokenizer.get_chat_template(self.template_arguments.get("chat_template"))
        dated = TODAY.sub(lambda call: f"{call[1]}{TEMPLATE_DATE.strftime(call[2])}{call[1]}", source)
        return {**self.template_arguments, "chat_template": dated}


def _unmarked(thought: str) -> str:
    return thought.strip().removeprefix(THINK_START).strip()
