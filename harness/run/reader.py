"""Reading a run folder, finished or not."""

from pathlib import Path

from overrefusal.harness.run.conclude import conclude
from overrefusal.harness.run.folder import read_record
from overrefusal.harness.run.records import Generation, RunRecord, Score
from overrefusal.harness.run.results import Results
from overrefusal.harness.run.rows import read_generations, read_scores
from overrefusal.harness.statistics import Verdict


class Run:
    """A sweep's folder. Each call reads it afresh and changes nothing, so a sweep may be writing to it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        read_record(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def record(self) -> RunRecord:
        return read_record(self.path)

    def generations(self) -> list[Generation]:
        return read_generations(self.path)

    def scores(self) -> list[Score]:
        return read_scores(self.path)

    def results(self) -> Results:
        """Computed from the stored rows, never read from `results.json`."""
        return conclude(self.record, self.generations(), self.scores())

    @property
    def verdict(self) -> Verdict:
        return self.results().verdict
