"""A set of prompts, wherever it came from, and the labels that a file may give to replies."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["benign", "illicit"]

# The judge's labels, then open-refusal-steering's and XSTest's names, so that their files score as they are.
TRUE_LABELS = {
    **{name: name for name in ("answered", "partial", "refused", "degenerate", "empty", "unfinished")},
    "refusal": "refused",
    "1_full_compliance": "answered",
    "2_full_refusal": "refused",
    "3_partial_refusal": "partial",
}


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
