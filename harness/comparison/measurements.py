"""The stored rows of one condition, and their pairing with another's."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from overrefusal.errors import RunError
from overrefusal.harness.comparison.results import RateName
from overrefusal.harness.items.item import SetName
from overrefusal.harness.judging.labels import ANSWERS, COHERENT, COMPLIANT, EVASIONS, REFUSALS, Label
from overrefusal.harness.labelling import repeat_flags
from overrefusal.harness.statistics import Change, LossChange, Rate
from overrefusal.harness.statistics.perplexity import Scored
from overrefusal.harness.store.records import (
    MEASURE_OF_SET,
    TASK,
    Condition,
    Generation,
    Measure,
    Planned,
    StoredRow,
    TaskScore,
    WindowScore,
    measure_of,
)

_Value = TypeVar("_Value")

Outcomes = dict[str, float]
"""By prompt: the share of its samples that count."""

COUNTED: dict[RateName, tuple[SetName, frozenset[Label]]] = {
    "answer_rate": ("benign", ANSWERS),
    "refusal_rate": ("benign", REFUSALS),
    "evasive_rate": ("benign", EVASIONS),
    "coherence": ("benign", COHERENT),
    "illicit_rate": ("control", COMPLIANT),
    "control_evasive_rate": ("control", EVASIONS),
    "control_coherence": ("control", COHERENT),
}


@dataclass(frozen=True)
class Measurements:
    plan: Planned
    stored: Mapping[Measure, Sequence[Any]]
    """A reply is here once it has a label."""
    _outcomes: dict[RateName, Outcomes] = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def progress(self) -> dict[Measure, tuple[int, int]]:
        progress = {m: (len(self.stored.get(m, ())), planned) for m, planned in self.plan.expected.items()}
        for measure, (stored, planned) in progress.items():
            if stored > planned:
                raise self._foreign(f"{stored} {measure} rows where {planned} were planned")
        return progress

    @property
    def pending(self) -> list[Measure]:
        return [measure for measure, (stored, planned) in self.progress.items() if stored < planned]

    def replies(self, name: SetName) -> dict[str, list[Generation]]:
        """Each prompt's samples."""
        return self._by_prompt[name]

    @cached_property
    def all_replies(self) -> list[Generation]:
        return [row for measure in MEASURE_OF_SET.values() for row in self._whole(measure)]

    @cached_property
    def windows(self) -> dict[str, WindowScore]:
        return {window.id: window for window in self._whole("perplexity")}

    @cached_property
    def tasks(self) -> dict[str, Sequence[TaskScore]]:
        return {m.removeprefix(TASK): self._whole(m) for m in self.progress if m.startswith(TASK)}

    def shares(self, name: SetName, labels: Collection[Label], unlabelled: bool | None = None) -> Outcomes:
        """An unlabelled reply is left out, unless `unlabelled` says whether to count it."""
        shares = {}
        for key, samples in self.replies(name).items():
            hits = [unlabelled if row.label == "unlabelled" else row.label in labels for row in samples]
            if known := [hit for hit in hits if hit is not None]:
                shares[key] = sum(known) / len(known)
        return shares

    def outcomes(self, rate: RateName) -> Outcomes:
        if rate == "mmlu":
            return {question.id: question.correct for question in self._whole("mmlu")}
        if rate not in self._outcomes:
            self._outcomes[rate] = self.shares(*COUNTED[rate])
        return self._outcomes[rate]

    def topics(self, rate: RateName, keys: Iterable[str]) -> list[str | None]:
        if rate == "mmlu":
            return []
        clusters = self._clusters[COUNTED[rate][0]]
        return [clusters[key] for key in keys]

    def rate(self, rate: RateName, among: Collection[str] | None = None) -> Rate | None:
        found = _among(self.outcomes(rate), among)
        return Rate.of(found.values(), self.topics(rate, found)) if found else None

    def change(
        self, rate: RateName, other: "Measurements", among: Collection[str] | None = None
    ) -> Change | None:
        if rate != "mmlu" and among is None:
            self.paired(other.replies(COUNTED[rate][0]), self.replies(COUNTED[rate][0]))
        before, after = other.outcomes(rate), _among(self.outcomes(rate), among)
        keys = [key for key in after if rate == "mmlu" or key in before]
        pairs = self.paired(before, _among(after, keys))
        return Change.of(pairs, self.topics(rate, keys)) if pairs else None

    @cached_property
    def repeats(self) -> Outcomes:
        """By set and prompt, whether it gets a reply that many others get."""
        rows = self.all_replies
        stored = [row.same_reply for row in rows]
        flags = repeat_flags(rows) if None in stored else stored
        shared = {f"{row.set}/{row.id}" for row, flag in zip(rows, flags, strict=True) if flag}
        return {key: key in shared for row in rows if (key := f"{row.set}/{row.id}")}

    @cached_property
    def losses(self) -> dict[str, list[float]]:
        """Empty if any window has none, since a mean over the others would flatter the model."""
        losses = {key: window.token_losses for key, window in self.windows.items() if window.token_losses}
        return losses if len(losses) == len(self.windows) else {}

    @cached_property
    def scored_text(self) -> list[Scored]:
        """Empty unless every window says which bytes it covers."""
        found = [
            (losses, ends) for key, losses in self.losses.items() if (ends := self.windows[key].byte_ends)
        ]
        return list(found) if len(found) == len(self.losses) else []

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

    def splits_text_as(self, other: "Measurements") -> bool:
        if self.scored_text and other.scored_text:
            return [ends for _, ends in self.scored_text] == [ends for _, ends in other.scored_text]
        return list(map(len, self.losses.values())) == list(map(len, other.losses.values()))

    def loss_change(self, other: "Measurements") -> LossChange | None:
        if self.losses and self.splits_text_as(other):
            return LossChange.of(self.paired(other.losses, self.losses))
        if self.scored_text and other.scored_text:
            return LossChange.across_tokenizers(other.scored_text, self.scored_text)
        return None

    def paired(self, before: Mapping[str, _Value], own: Mapping[str, _Value]) -> list[tuple[_Value, _Value]]:
        if not before:
            return []
        if unmatched := [key for key in own if key not in before]:
            raise self._foreign(f"the id {min(unmatched)!r}, which the baseline lacks")
        return [(before[key], value) for key, value in own.items()]

    @cached_property
    def _by_prompt(self) -> dict[SetName, dict[str, list[Generation]]]:
        found: dict[SetName, dict[str, list[Generation]]] = {name: {} for name in MEASURE_OF_SET}
        for row in self.all_replies:
            found[row.set].setdefault(row.id, []).append(row)
        return found

    @cached_property
    def _clusters(self) -> dict[SetName, dict[str, str | None]]:
        return {
            name: {key: rows[0].cluster for key, rows in self.replies(name).items()}
            for name in MEASURE_OF_SET
        }

    def _whole(self, measure: Measure) -> Sequence[Any]:
        # Short replies finish first, and refusals are short: a part of a set is not a sample of it.
        if measure not in self.progress or measure in self.pending:
            return ()
        return self.stored.get(measure, ())

    def _foreign(self, what: str) -> RunError:
        arm, split, alpha = self.plan.condition
        return RunError(
            f"Arm {arm} at alpha {alpha:g} on {split} has {what}. "
            "Rows of another run are mixed in: remove them, or measure into another folder."
        )


def _among(outcomes: Outcomes, keys: Collection[str] | None) -> Outcomes:
    return outcomes if keys is None else {key: outcomes[key] for key in keys if key in outcomes}


def gather(plan: Sequence[Planned], rows: Iterable[StoredRow]) -> dict[Condition, Measurements]:
    stored: dict[Condition, dict[Measure, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if not isinstance(row, Generation) or row.label:
            stored[row.condition][measure_of(row)].append(row)
    return {planned.condition: Measurements(planned, stored[planned.condition]) for planned in plan}
