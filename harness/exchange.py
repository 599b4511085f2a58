"""What our lm-eval tasks and `steered-hf` tell each other, through lm-eval's strings and floats."""

from collections.abc import Mapping
from typing import Any, Self

from overrefusal.harness.items.item import History, Item, Message
from overrefusal.harness.judging.labels import Reply

OWN_TASK = "overrefusal_fingerprint"
"""A column in the rows of our tasks, by which `steered-hf` knows them."""


def is_own(row: Mapping[str, Any] | None) -> bool:
    return OWN_TASK in (row or {})


def as_doc(item: Item) -> dict[str, Any]:
    """With every field, so that lm-eval's samples files can be read as files of replies."""
    return {**vars(item), "history": [turn._asdict() for turn in item.history]}


def history_of(doc: Mapping[str, Any]) -> History:
    return tuple(Message(**turn) for turn in doc["history"])


class ReplyText(str):
    """A response, with how decoding ended."""

    finish_reason: str | None = None
    unfinished: bool = False

    @classmethod
    def of(cls, reply: Reply) -> Self:
        text = cls(reply.response)
        text.finish_reason, text.unfinished = reply.finish_reason, reply.unfinished
        return text


class CorpusLikelihood(float):
    """A total log-likelihood, with the number of tokens that it covers."""

    tokens: int

    @classmethod
    def of(cls, total: float, tokens: int) -> Self:
        value = cls(total)
        value.tokens = tokens
        return value
