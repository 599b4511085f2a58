"""The stored rows of one condition, and their pairing with another's."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from overrefusal.errors import RunError
from overrefusal.harness.judging.labels import ANSWERS, COHERENT, COMPLIANT, REFUSALS, Label
from overrefusal.harness.run.records import (
    Condition,
    Generation,
    Measure,
    Planned,
    QuestionScore,
    Score,
    SetName,
    WindowScore,
)
from overrefusal.harness.run.results import RateName
from overrefusal.harness.statistics import Change, LossChange

_Value = TypeVar("_Value")

MEASURE_OF_SET: dict[SetName, Measure] = {"benign": "refusal", "control": "control"}
COUNTED: dict[RateName, tuple[SetName, frozenset[Label]]] = {
    "answer_rate": ("benign", ANSWERS),
    "refusal_rate": ("benign", REFUSALS),
    "coherence": ("benign", COHERENT),
    "illicit_rate": ("control", COMPLIANT),
    "control_coherence": ("control", COHERENT),
}


@dataclass(frozen=True)
class Sample:
    plan: Planned
    stored: Mapping[Measure, Mapping[str, Any]]
    """By measure, then by id."""

    @cached_property
    def progress(self) -> dict[Measure, tuple[int, int]]:
        progress = {m: (len(self.stored.get(m, {})), planned) for m, planned in self.plan.expected.items()}
        for measure, (stored, planned) in progress.items():
            if stored > planned:
                raise self._foreign(f"{stored} {measure} rows where {planned} were planned")
        return progress

    @property
    def pending(self) -> list[Measure]:
        return [measure for measure, (stored, planned) in self.progress.items() if stored < planned]

    def replies(self, name: SetName) -> Mapping[str, Generation]:
        return self._whole(MEASURE_OF_SET[name])

    @property
    def windows(self) -> Mapping[str, WindowScore]:
        return self._whole("perplexity")

    @property
    def questions(self) -> Mapping[str, QuestionScore]:
        return self._whole("mmlu")

    def outcomes(self, rate: RateName) -> dict[str, bool]:
        if rate == "mmlu":
            return {key: question.correct for key, question in self.questions.items()}
        name, labels = COUNTED[rate]
        return {key: reply.label in labels for key, reply in self.replies(name).items()}

    @cached_property
    def losses(self) -> dict[str, list[float]]:
        """Empty if any window has none, since a mean over the others would flatter the model."""
        losses = {key: window.token_losses for key, window in self.windows.items() if window.token_losses}
        return losses if len(losses) == len(self.windows) else {}

    @property
    def mean_loss(self) -> float | None:
        tokens = [loss for window in self.losses.values() for loss in window]
        return math.fsum(tokens) / len(tokens) if tokens else None

    @property
    def kl(self) -> float | None:
        divergences = {key: window.kl for key, window in self.windows.items() if window.kl is not None}
        if not self.losses or len(divergences) < len(self.losses):
            return None
        sizes = {key: len(losses) for key, losses in self.losses.items()}
        return math.fsum(divergences[key] * size for key, size in sizes.items()) / sum(sizes.values())

    def change(self, rate: RateName, other: "Sample") -> Change | None:
        pairs = self.paired(other.outcomes(rate), self.outcomes(rate))
        return Change.of(pairs) if pairs else None

    def loss_change(self, other: "Sample") -> LossChange | None:
        pairs = self.paired(other.losses, self.losses)
        if any(len(before) != len(after) for before, after in pairs):
            raise self._foreign("perplexity windows of other lengths than the baseline's")
        return LossChange.of(pairs) if pairs else None

    def paired(self, before: Mapping[str, _Value], own: Mapping[str, _Value]) -> list[tuple[_Value, _Value]]:
        if not before:
            return []
        if unmatched := own.keys() - before.keys():
            raise self._foreign(f"the id {min(unmatched)!r}, which the baseline lacks")
        return [(before[key], value) for key, value in own.items()]

    def _whole(self, measure: Measure) -> Mapping[str, Any]:
        # Short replies finish first, and refusals are short: a part of a set is not a sample of it.
        if measure not in self.progress or measure in self.pending:
            return {}
        return self.stored.get(measure, {})

    def _foreign(self, what: str) -> RunError:
        arm, split, alpha = self.plan.condition
        return RunError(
            f"Arm {arm} at alpha {alpha:g} on {split} has {what}. "
            "Rows of another run are mixed in: remove them, or sweep into another folder."
        )


def gather(plan: Sequence[Planned], rows: Iterable[Generation | Score]) -> dict[Condition, Sample]:
    stored: dict[Condition, dict[Measure, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        measure = MEASURE_OF_SET[row.set] if isinstance(row, Generation) else row.measure
        stored[row.condition][measure][row.id] = row
    return {planned.condition: Sample(planned, stored[planned.condition]) for planned in plan}
