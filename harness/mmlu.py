"""MMLU's prompt, which is the one that lm-eval's own `mmlu` tasks use, with no chat template."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

LETTERS = "ABCD"
CHANCE_SCORE = 1 / len(LETTERS)
CONTINUATIONS = tuple(f" {letter}" for letter in LETTERS)

Question = Mapping[str, Any]


def prompt(question: Question, examples: Sequence[Question] = ()) -> str:
    subject = question["subject"].replace("_", " ")
    solved = "".join(f"{_asked(example)}{CONTINUATIONS[example['answer']]}\n\n" for example in examples)
    opening = f"The following are multiple choice questions (with answers) about {subject}."
    return f"{opening}\n\n{solved}{_asked(question)}"


def choice(log_likelihoods: Sequence[float]) -> int | None:
    """None for a collapsed model, which would otherwise pick A every time and score 25%."""
    if not all(map(math.isfinite, log_likelihoods)):
        return None
    return max(range(len(log_likelihoods)), key=log_likelihoods.__getitem__)


def _asked(question: Question) -> str:
    choices = "".join(
        f"{letter}. {text}\n" for letter, text in zip(LETTERS, question["choices"], strict=True)
    )
    return f"{question['question'].strip()}\n{choices}Answer:"
