"""Asking a system for what a run lacks, and storing each batch. A stored row is never computed again."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path

from overrefusal.harness.items.material import Material
from overrefusal.harness.items.tasks import Graded
from overrefusal.harness.judging import Judge
from overrefusal.harness.labelling import label, settle, waiting_for_labels
from overrefusal.harness.model.ranks import Ranks
from overrefusal.harness.settings import EvaluationSettings
from overrefusal.harness.store.records import (
    MEASURE_OF_SET,
    TASK,
    Measure,
    Measured,
    Planned,
    StoredRow,
    TaskScore,
    measure_of,
)
from overrefusal.harness.store.rows import Rows, append
from overrefusal.harness.systems.system import Ask, System

TOTALS = "totals"
_TITLES = {"perplexity": "Perplexity", "mmlu": "MMLU"}


def expected_replies(system: System, material: Material) -> dict[Measure, int]:
    return {
        MEASURE_OF_SET[name]: sum(len(system.samples(item)) for item in found.items)
        for name, found in material.prompts.items()
    }


def expected_scores(system: System, measure: Measure, material: Material) -> int:
    """A task has one more row than questions, for its totals."""
    return len({*system.ids(measure, material), *([TOTALS] if measure.startswith(TASK) else [])})


@dataclass(frozen=True)
class Recorder:
    folder: Path
    judge: Judge
    settings: EvaluationSettings
    ranks: Ranks

    @cached_property
    def rows(self) -> Rows:
        return Rows(self.folder)

    def missing_replies(self, system: System, plan: Sequence[Planned], material: Material) -> list[Ask]:
        done = {(row.condition, row.set, row.id, row.sample) for row in self.rows.generations()}
        places = [Measured(**planned.place) for planned in plan]
        return [
            Ask(place, name, position, item, sample)
            for name, found in material.prompts.items()
            for position, item in enumerate(found.items)
            for sample in system.samples(item)
            for place in places
            if (place.condition, name, item.id, sample) not in done
        ]

    def is_stored(self, planned: Planned) -> bool:
        rows: list[StoredRow] = [*self.rows.generations(), *self.rows.scores()]
        stored = Counter(measure_of(row) for row in rows if row.condition == planned.condition)
        return all(stored[measure] >= count for measure, count in planned.expected.items())

    def record(self, system: System, plan: Sequence[Planned], material: Material) -> None:
        """`plan` holds the conditions of one arm, which share batches and take the same measures."""
        by_item = groupby(self.missing_replies(system, plan, material), lambda ask: (ask.set, ask.item))
        stored = [row for row in self.rows.generations() if row.split == material.split]
        if asks := [
            ask for group in self.ranks.share([list(group) for _, group in by_item]) for ask in group
        ]:
            self._store("Replies", plan, system.replies(asks, stored), len(asks))
        self.ranks.wait()
        for measure in plan[0].expected:
            if measure not in MEASURE_OF_SET.values():
                self._score(system, measure, plan, material)

    def label(self) -> None:
        alike = defaultdict(list)  # Rows that a judge may read as one go to one rank.
        for row in waiting_for_labels(self.folder, self.rows.generations(), self.judge):
            alike[row.prompt, row.response].append(row)
        share = [row for rows in self.ranks.share(list(alike.values())) for row in rows]
        with self.ranks.together():
            label(self.folder, self.judge, share, self.settings.progress, self.settings.requests)
        with self.ranks.together():
            if self.ranks.leads:
                settle(self.folder, self.rows.generations(), self.judge)

    def _score(self, system: System, measure: Measure, plan: Sequence[Planned], material: Material) -> None:
        done = {(row.condition, row.id) for row in self.rows.scores() if measure_of(row) == measure}
        ids = system.ids(measure, material)
        missing = [(name, [p for p in plan if (p.condition, name) not in done]) for name in ids]
        if wanted := dict(self.ranks.share([each for each in missing if each[1]])):
            title, total = _TITLES.get(measure, measure.removeprefix(TASK)), sum(map(len, wanted.values()))
            self._store(title, plan, system.scores(measure, material, wanted), total)
        self.ranks.wait()
        if measure.startswith(TASK) and TOTALS not in ids and self.ranks.leads:
            unfinished = [planned for planned in plan if (planned.condition, TOTALS) not in done]
            append(self.folder, self._totals(measure.removeprefix(TASK), unfinished, material))
        self.ranks.wait()

    def _totals(self, task: str, plan: Sequence[Planned], material: Material) -> Iterator[TaskScore]:
        rows = [row for row in self.rows.scores() if isinstance(row, TaskScore) and row.task == task]
        for planned in plan:
            graded = {
                row.id: Graded(row.values, row.others) for row in rows if row.condition == planned.condition
            }
            yield TaskScore(**planned.place, task=task, id=TOTALS, totals=material.tasks[task].totals(graded))

    def _store(
        self, title: str, plan: Sequence[Planned], batches: Iterable[Sequence[StoredRow]], total: int
    ) -> None:
        task, done = f"{title}: {plan[0].arm}, {plan[0].split}", 0
        self.settings.progress(task, done, total)
        for batch in filter(None, batches):
            append(self.folder, batch)
            done += len(batch)
            self.settings.progress(task, done, total)
