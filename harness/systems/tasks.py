"""Putting an lm-eval task's questions to a live system."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from overrefusal.harness.items.tasks import Question, Task
from overrefusal.harness.store.records import Measured, TaskScore
from overrefusal.harness.systems.system import Wanted

DEFAULT_TOKENS = 256


class Posed(NamedTuple):
    name: str
    arguments: tuple[Any, ...]
    """As lm-eval gives them: a context with its continuation or generation settings, or a text."""
    alpha: float

    @property
    def new_tokens(self) -> int:
        from lm_eval.models.utils import normalize_gen_kwargs

        return int(normalize_gen_kwargs(self.arguments[1], DEFAULT_TOKENS)["max_gen_toks"])

    def cut(self, text: str) -> str:
        stops = self.arguments[1].get("until") or []
        for stop in filter(None, [stops] if isinstance(stops, str) else stops):
            text = text.partition(stop)[0]
        return text


Responder = Callable[[str, Sequence[Sequence[Posed]]], Iterator[dict[int, list[Any]]]]
"""From a kind of request and each question's requests, to batches of responses by question."""


def task_scores(task: Task, wanted: Wanted, respond: Responder) -> Iterator[list[TaskScore]]:
    for kind in sorted({task.questions[name].kind for name in wanted}):
        asked = [
            (name, p) for name, places in wanted.items() if task.questions[name].kind == kind for p in places
        ]
        groups = [
            [
                Posed(f"Question {name}", request.args, place.alpha)
                for request in task.questions[name].requests
            ]
            for name, place in asked
        ]
        for batch in respond(kind, groups):
            yield [_scored(task, *asked[index], responses) for index, responses in batch.items()]


def _scored(task: Task, name: str, place: Measured, responses: Sequence[Any]) -> TaskScore:
    question: Question = task.questions[name]
    graded = question.grade(responses)
    if any(isinstance(response, tuple) and response[0] == float("-inf") for response in responses):
        # A collapsed model would pick the first choice every time, and score as guessing does.
        graded = graded._replace(values=dict.fromkeys(graded.values, 0.0))
    text = responses[0] if isinstance(responses[0], str) else None
    return TaskScore(
        **place.place, **graded._asdict(), task=task.name, id=name, chance=question.chance, response=text
    )
