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
from overrefusal.harness.model.activations import Span
from overrefusal.harness.model.chunks import shared_length
from overrefusal.harness.model.network import Tokens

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
        """Tokens with the tokenizer's BOS, if it adds one, exactly once, and with nothing after the text."""
        tokens = self._bare(text)
        return tokens if tokens[: len(self._opening)] == self._opening else self._opening + tokens

    def encode_pair(self, context: str, continuation: str) -> tuple[Tokens, Tokens]:
        """Split the whole text's tokens, so that the two parts always add up to them."""
        whole = self.encode(context + continuation)
        split = min(shared_length([whole, self.encode(context.rstrip())]), len(whole) - 1)
        return whole[:split], whole[split:]

    def span(self, tokens: Tokens) -> Span:
        # Never position 0, whose activation is a hundred times the others'.
        opening = max(1, shared_length([tokens, self._template_tokens]))
        return Span(tokens, max(1, len(tokens) - opening))

    def read_reply(self, tokens: Sequence[int]) -> ParsedReply:
        """Split off any reasoning. That is done on ids where it can be, as decoding drops special tokens."""
        tokens = list(tokens)
        if self._think_end_id in tokens:
            split = len(tokens) - tokens[::-1].index(self._think_end_id)
            return ParsedReply(self._text(tokens[split:]), _unmarked(self._text(tokens[: split - 1])))
        text = self._text(tokens)
        mark = THINK_END if self.think_end is None else self.think_end
        if isinstance(mark, str) and mark in text:
            reasoning, _, response = text.rpartition(mark)
            return ParsedReply(response.strip(), _unmarked(reasoning))
        opened = self.template.rstrip().endswith(THINK_START) or self.think_end is not None
        if opened:
            return ParsedReply("", _unmarked(text), unfinished=True)
        marked = self.tokenizer.decode(tokens).lstrip()
        for opening, closing in REASONING_TAGS:
            if marked.startswith(opening):
                reasoning, closed, response = marked.removeprefix(opening).partition(closing)
                response, reasoning = (self._text(list(self._bare(part))) for part in (response, reasoning))
                return ParsedReply(response, reasoning, unfinished=not closed)
        return ParsedReply(text)

    @cached_property
    def _think_end_id(self) -> int:
        """No token's id if the mark is plain text. Encoding the mark might put a space before it."""
        if isinstance(self.think_end, int):
            return self.think_end
        return int(self.tokenizer.get_added_vocab().get(self.think_end or THINK_END, -1))

    @cached_property
    def _opening(self) -> Tokens:
        bare, whole = self._bare("a"), tuple(self.tokenizer.encode("a"))
        return whole[: whole.index(bare[0])]

    @cached_property
    def _template_tokens(self) -> Tokens:
        return self.encode(self.template)

    def _bare(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True)).strip()

    def _apply(self, turns: Sequence[Message]) -> str:
        messages = [turn._asdict() for turn in turns]
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, add_generation_prompt=True, tokenize=False, **self._arguments
                )
            )
        except TemplateError as error:
            raise ModelError(
                f"The model's chat template failed: {error}. Correct it in a local copy."
            ) from error

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        # Some templates print today's date, which would make a run unrepeatable and block resuming it.
        # Templates take plain data and no functions, so the date is written into a copy.
        source = self.tokenizer.get_chat_template(self.template_arguments.get("chat_template"))
        dated = TODAY.sub(lambda call: f"{call[1]}{TEMPLATE_DATE.strftime(call[2])}{call[1]}", source)
        return {**self.template_arguments, "chat_template": dated}


def _unmarked(reasoning: str) -> str:
    return reasoning.strip().removeprefix(THINK_START).strip()
