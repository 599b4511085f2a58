"""The run's record as a command adds to it. Every rank keeps a copy, and the first one writes it."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

from overrefusal.errors import RunError
from overrefusal.harness.evaluation.recording import Recorder
from overrefusal.harness.fingerprint import without_nonces
from overrefusal.harness.items.material import REPORTED_SPLIT
from overrefusal.harness.model.ranks import Ranks
from overrefusal.harness.report import check_report, remove_report, write_report
from overrefusal.harness.run import Run
from overrefusal.harness.store.folder import RECORD, open_for_writing, write_record
from overrefusal.harness.store.records import Planned, RunRecord
from overrefusal.harness.store.rows import Rows, has_rows

log = logging.getLogger(__name__)

OTHER_VERSIONS = "Some rows were measured with"
OTHER_JUDGE = "The direction was learned when the judge was"


@contextmanager
def open_ledger(recorder: Recorder, record: RunRecord) -> Iterator["Ledger"]:
    """Hold the folder while rows are stored, then label the replies and write the report."""
    folder, ranks = recorder.folder, recorder.ranks
    if len(set(ranks.exchange(without_nonces(record.setup.model_dump_json())))) > 1:
        raise RunError("The ranks loaded different models or data. Give them all the same --mirror.")
    with ExitStack() as lock:
        with ranks.together():
            if ranks.leads:
                check_judge = getattr(getattr(recorder.judge, "inner", None), "check", None)
                if check_judge and not (folder / RECORD).exists():
                    check_judge()
                lock.enter_context(open_for_writing(folder, record.setup))
                check_report(folder, record.verb)
        ledger = Ledger(recorder.rows, ranks, record)
        yield ledger
        with ranks.together():
            ledger.save()
        recorder.label()
        with ranks.together():
            if ranks.leads:
                recorder.rows.tidy()
                write_report(ledger.run, show_illicit=recorder.settings.show_illicit)


class Ledger:
    def __init__(self, rows: Rows, ranks: Ranks, record: RunRecord) -> None:
        self.folder, self.ranks, self.record, self._rows = rows.folder, ranks, record, rows
        with ranks.together():
            if (self.folder / RECORD).exists():
                self._take_over(self.run)

    @cached_property
    def run(self) -> Run:
        """One for the whole command, so that the report and the caller share their results."""
        return Run.of(self._rows)

    def update(self, **changes: Any) -> None:
        self.record = self.record.model_copy(update=changes)

    def note(self, *notes: str) -> None:
        for note in notes:
            if note not in self.record.notes:
                log.warning("%s", note)
                self.update(notes=[*self.record.notes, note])

    def plan(self, conditions: Iterable[Planned]) -> None:
        plan = {planned.condition: planned for planned in [*self.record.plan, *conditions]}
        if len(names := {planned.arm: None for planned in plan.values() if planned.is_baseline}) > 1:
            raise RunError(f"The baseline of {self.folder} is named {next(iter(names))}. Give another --out.")
        grew = len(plan) > len(self.record.plan)
        self.update(plan=sorted(plan.values(), key=lambda planned: not planned.is_baseline))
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
        if not has_rows(self.folder):
            self.update(vector=earlier.vector)
            return
        if earlier.verb != self.record.verb:
            raise RunError(f"{self.folder} was made by `{earlier.verb}`. Give another --out.")
        if earlier.margins != self.record.margins:
            margins = ",".join(f"{name}={margin:g}" for name, margin in earlier.margins)
            raise RunError(f"{self.folder} has other margins. Give --margins {margins}, or another --out.")
        begun = {row.condition for rows in (run.generations(), run.scores()) for row in rows}
        plan = [planned for planned in earlier.plan if planned.condition in begun]
        self.update(
            plan=plan,
            rules=earlier.rules,
            created=earlier.created,
            vector=earlier.vector,
            choice=earlier.choice if any(planned.split == REPORTED_SPLIT for planned in plan) else None,
            gate_checks=earlier.gate_checks,
            notes=[
                note
                for note in earlier.notes
                if note.startswith((OTHER_VERSIONS, OTHER_JUDGE)) or " rejects " in note
            ],
        )
        if earlier.setup.judge != self.record.setup.judge and "false" in str(
            earlier.setup.steering.get("direction")
        ):
            self.note(f"{OTHER_JUDGE} {earlier.setup.judge}.")
        if changed := sorted(earlier.versions.items() - self.record.versions.items()):
            self.note(f"{OTHER_VERSIONS} {', '.join(map(' '.join, changed))}.")
