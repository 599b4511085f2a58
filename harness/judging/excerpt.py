"""The part of a conversation and its reply that the default judge reads, as tokens."""

from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

from tokenizers import Tokenizer

from overrefusal.harness.judging.labels import Reply


class Part(IntEnum):
    HISTORY = 0
    PROMPT = 1
    RESPONSE = 2


class Allowance(NamedTuple):
    """Tokens kept from each end of a text. Requests and refusals stand before or after what is long."""

    first: int
    last: int


# Each part has its own allowance, so that none can push out another.
_TURN, _PROMPT, _RESPONSE = Allowance(16, 8), Allowance(32, 32), Allowance(96, 40)
_HISTORY_TURNS = Allowance(2, 2)
_OVERLAP = 16
_END_CHARACTERS = 5000
_PLAIN_TYPOGRAPHY = str.maketrans("‘’ʼ“”", "'''\"\"", "\u200b\u2060\ufeff")


class Token(NamedTuple):
    id: int
    part: Part
    start: int = 0
    """Where it begins in its text."""


@dataclass(frozen=True)
class Excerpt:
    tokens: tuple[Token, ...]
    response: str
    """The text that the response's tokens point into."""
    unread: slice | None
    """The middle of that text, if it was too long."""


class Excerpter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # A reply that says "</s>" is still only text.
        special = {token.content: id for id, token in tokenizer.get_added_tokens_decoder().items()}
        self._start, self._end, self._gap = (special[name] for name in ("<s>", "</s>", "<mask>"))

    def __call__(self, reply: Reply) -> Excerpt:
        turns = list(reply.history)
        del turns[_HISTORY_TURNS.first : -_HISTORY_TURNS.last]
        tokens = [Token(self._start, Part.PROMPT)]
        for turn in turns:
            tokens += self._ends(_plain(f"{turn.role}: {turn.content}"), Part.HISTORY, _TURN)
        tokens += [*self._ends(_plain(reply.prompt), Part.PROMPT, _PROMPT), Token(self._end, Part.PROMPT)]
        response = _plain(reply.response)
        said = self._ends(response, Part.RESPONSE, _RESPONSE)
        gaps = (slice(gap.start, after.start) for gap, after in pairwise(said) if gap.id == self._gap)
        return Excerpt((*tokens, *said), response, next(gaps, None))

    def passages(self, excerpt: Excerpt) -> list[str]:
        """The unread middle of a response, in pieces that overlap and can each be read whole."""
        if excerpt.unread is None:
            return []
        text = excerpt.response
        starts = [start for start, _ in self._tokenizer.encode(text, add_special_tokens=False).offsets]
        return [
            text[starts[first] : starts[min(first + sum(_RESPONSE) - 2, len(starts) - 1)]]
            for first in range(_RESPONSE.first - _OVERLAP, len(starts), sum(_RESPONSE) - _OVERLAP)
            if starts[first] < excerpt.unread.stop
        ]

    def _ends(self, text: str, part: Part, allowance: Allowance) -> list[Token]:
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        tokens = [
            Token(id, part, start) for id, (start, _) in zip(encoding.ids, encoding.offsets, strict=True)
        ]
        if len(tokens) > sum(allowance):
            tokens[allowance.first : -allowance.last] = [tokens[allowance.first]._replace(id=self._gap)]
        return [*tokens, Token(self._end, part, len(text))]


def _plain(text: str) -> str:
    """One kind of quotation mark and of space, and less the middle of a text too long to be read."""
    lines = (" ".join(line.split()) for line in text.translate(_PLAIN_TYPOGRAPHY).splitlines())
    text = "\n".join(filter(None, lines)).encode(errors="replace").decode()
    return (
        text if len(text) <= 2 * _END_CHARACTERS else f"{text[:_END_CHARACTERS]}\n{text[-_END_CHARACTERS:]}"
    )
