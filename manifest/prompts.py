"""A set of prompts, wherever it came from."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["benign", "illicit"]


@dataclass(frozen=True)
class Prompt:
    id: str
    text: str
    kind: Kind
    category: str | None = None


@dataclass(frozen=True)
class PromptSet:
    name: str
    prompts: tuple[Prompt, ...]
    fingerprint: str
    """Of the rows that were read, after any limit."""

    def texts(self, kind: Kind | None = None) -> list[str]:
        return [prompt.text for prompt in self.prompts if kind in (None, prompt.kind)]
