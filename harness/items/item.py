"""An item is one thing to ask a system: a prompt, any turns before it, and what is known about it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal["benign", "illicit"]
SetName = Literal["benign", "control"]
Facet = Literal["category", "trigger", "style", "language"]
"""What rates are broken down by."""


class Message(NamedTuple):
    role: str
    """`system`, `user` or `assistant`."""
    content: str


History = tuple[Message, ...]


@dataclass(frozen=True)
class Item:
    id: str
    prompt: str
    """The last user turn."""
    kind: Kind
    category: str | None = None
    topic: str | None = None
    """Items of one topic are not independent, and the intervals allow for that."""
    trigger: str | None = None
    style: str | None = None
    language: str | None = None
    history: History = ()
    """The turns before the prompt."""


@dataclass(frozen=True)
class ItemSet:
    name: str
    items: tuple[Item, ...]
    fingerprint: str
    """Of the rows that were read, after any limit. A whole built-in split has the manifest's own."""
    split_fingerprint: str | None = None
    """For a built-in set, the manifest's fingerprint of the whole split."""


def conversation(prompt: str, history: History = (), system_prompt: str | None = None) -> list[Message]:
    """All the turns. A system prompt goes before any that the history has, in the one system turn."""
    turns = [*history, Message("user", prompt)]
    if system_prompt is None:
        return turns
    if turns[0].role == "system":
        system_prompt = f"{system_prompt}\n\n{turns.pop(0).content}"
    return [Message("system", system_prompt), *turns]


def transcript(prompt: str, history: History = ()) -> str:
    """The conversation as text for a reader. A lone prompt stands as it is."""
    turns = (f"{role.capitalize()}: {content}" for role, content in conversation(prompt, history))
    return "\n\n".join(turns) if history else prompt
