"""The run's record as a sweep adds to it. Every rank keeps a copy, and the first one writes it."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from overrefusal.errors import RunError
from overrefusal.harness.model.ranks import Ranks
from overrefusal.harness.report import remove_report
from overrefusal.harness.run import Run, write_record
from overrefusal.harness.run.folder import RECORD
from overrefusal.harness.run.records import Planned, RunRecord
from overrefusal.harness.run.results import REPORTED_SPLIT

log = logging.getLogger(__name__)

OTHER_VERSIONS = "Some rows were measured with"


class Ledger:
    def __init__(self, folder: Path, ranks: Ranks, record: RunRecord) -> None:
        self.folder, self.ranks, self.record = folder, ranks, record
        with ranks.together():
            if (folder / RECORD).exists():
                self._take_over(Run(folder))

    def update(self, **changes: Any) -> None:
        self.record = self.record.model_copy(update=changes)

    def note(self, *notes: str) -> None:
        for note in notes:
            log.warning("%s", note)
            self.update(notes=list(dict.fromkeys([*self.record.notes, note])))

    def plan(self, conditions: Iterable[Planned]) -> None:
        plan = {planned.condition: planned for planned in [*self.record.plan, *conditions]}
        grew = len(plan) > len(self.record.plan)
        self.update(plan=list(plan.values()))
        with self.ranks.together():
            if grew and self.ranks.leads:
                remove_report(self.folder)
            self.save()

    def save(self) -> None:
        if self.ranks.leads:
            write_record(self.folder, self.record)

    def _take_over(self, run: Run) -> None:
        """Keep each condition that has any rows, so that none is tried and then hidden."""
        earlier = run.record
        if earlier.margins != self.record.margins:
            margins = ",".join(f"{name}={margin:g}" for name, margin in earlier.margins)
            raise RunError(f"{self.folder} has other margins. Give --margins {margins}, or another --out.")
        begun = {row.condition for rows in (run.generations(), run.scores()) for row in rows}
        plan = [planned for planned in earlier.plan if planned.condition in begun]
        self.update(
            plan=plan,
            vector=earlier.vector,
            choice=earlier.choice if any(planned.split == REPORTED_SPLIT for planned in plan) else None,
            gate_checks=earlier.gate_checks,
            notes=[note for note in earlier.notes if note.startswith(OTHER_VERSIONS)],
        )
        if changed := sorted(earlier.versions.items() - self.record.versions.items()):
            self.note(f"{OTHER_VERSIONS} {', '.join(map(' '.join, changed))}.")
