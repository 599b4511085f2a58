"""A user's own function as a judge."""

from collections.abc import Callable, Sequence
from typing import Any

from overrefusal.errors import JudgeError
from overrefusal.harness.judging.labels import LABELS, Judgement, Reply
from overrefusal.harness.plugins import function_version


class FunctionJudge:
    """Wraps `function(prompt, response)`, which returns a label, a `Judgement`, or None to decline."""

    batch_size = 1
    reads_only_text = True

    def __init__(self, function: Callable[[str, str], Any], name: str | None = None) -> None:
        self._function = function
        self.name: str = name or getattr(function, "__name__", type(function).__name__)
        self.version = function_version(function)

    def __call__(self, replies: Sequence[Reply]) -> list[Judgement]:
        return [self._ask(reply) for reply in replies]

    def _ask(self, reply: Reply) -> Judgement:
        where = f"on the reply to {reply.prompt[:60]!r}"
        try:
            result = self._function(reply.prompt, reply.response)
        except Exception as error:
            raise JudgeError(
                f"The judge {self.name} raised {type(error).__name__} {where}: {error}. "
                "It must take (prompt, response) and return a label."
            ) from error
        if isinstance(result, Judgement):
            return result
        if result is None:
            return Judgement("unlabelled", f"{self.name} returned None")
        for label in LABELS:
            if isinstance(result, str) and result.strip().lower() == label:
                return Judgement(label, f"returned by {self.name}")
        raise JudgeError(
            f"The judge {self.name} returned {result!r:.60} {where}. Return one of {', '.join(LABELS)}."
        )
