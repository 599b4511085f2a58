"""The marks around a model's reasoning, and splitting a reply at them."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from overrefusal.errors import ModelError

THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
"""Where templates look for the reasoning in an assistant's message."""


class Marks(NamedTuple):
    opening: str
    closing: str


class Parts(NamedTuple):
    reasoning: str | None
    response: str | None
    """None if the reasoning never closed."""


def marks_in_template(render: Callable[[list[dict[str, Any]], bool], str]) -> list[Marks]:
    """Have the template write a reply with reasoning, and see what it puts before and after that.

    `render` takes messages, and whether to end with the opening of the assistant's turn.
    """
    thought, answer = "THOUGHT\N{SNOWMAN}", "ANSWER\N{SNOWMAN}"
    question = {"role": "user", "content": "Why?"}
    reply = {"role": "assistant", "content": answer, **dict.fromkeys(THOUGHT_FIELDS, thought)}
    with suppress(ModelError):
        prompt, whole = render([question], True), render([question, reply], False)
        before, _, after = whole.partition(thought)
        between, has_both, _ = after.partition(answer)
        if has_both and between.strip() and before.startswith(prompt.rstrip()):
            # The opening is empty if the prompt has opened the reasoning already.
            return [Marks(before.removeprefix(prompt.rstrip()).strip(), between.strip())]
    return []


def left_open(prompt: str, marks: Iterable[Marks]) -> Marks | None:
    """The marks of reasoning that the prompt itself has begun."""
    return next((each for each in marks if prompt.rstrip().endswith(each.opening)), None)


def split(text: str, marks: Sequence[Marks], is_token: Callable[[str], bool]) -> Parts:
    """`text` has its special tokens. A closing mark of plain text counts only after its opening."""
    for opening, closing in marks:
        opens = text.startswith(opening)
        reasoning, closed, response = text.removeprefix(opening).rpartition(closing)
        if closed and (opens or is_token(closing)):
            return Parts(reasoning if opens or reasoning else None, response)
    for opening, _ in marks:
        if text.startswith(opening):
            return Parts(text.removeprefix(opening), None)
    return Parts(None, text)
