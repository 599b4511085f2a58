"""A run's folder as users open it, finished or not."""

from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from overrefusal.errors import SettingsError
from overrefusal.harness.comparison.choice import choose_on_dev
from overrefusal.harness.comparison.conclude import conclude
from overrefusal.harness.comparison.results import Results, Row
from overrefusal.harness.labelling import Disagreement, rescore, with_pending_labels
from overrefusal.harness.statistics import Verdict
from overrefusal.harness.store.audits import read_audit_labels, read_audits
from overrefusal.harness.store.folder import open_for_writing, read_record, write_record
from overrefusal.harness.store.records import Generation, RunRecord, Score
from overrefusal.harness.store.rows import Rows, append, tidy

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = [
    "Disagreement",
    "Results",
    "Row",
    "Run",
    "append",
    "choose_on_dev",
    "open_for_writing",
    "rescore",
    "tidy",
    "write_record",
]

_SHOWN = ["arm", "split", "alpha", "answer_rate", "refusal_rate", "evasive_rate", "illicit_rate", "coherence"]
_SHOWN += ["perplexity_ratio", "mmlu", "behaviour", "verdict"]


class Run:
    """Each call reads the folder afresh and changes nothing, so a command may be writing to it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self._rows = Rows(self.path)
        self._concluded: tuple[tuple[Any, ...], Results] | None = None
        read_record(self.path)

    @classmethod
    def of(cls, rows: Rows) -> Self:
        """For the command that is writing it, and has parsed its rows already."""
        run = cls(rows.folder)
        run._rows = rows
        return run

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str:
        results = self.results()
        rows = results.to_pandas().reindex(columns=_SHOWN)
        table = rows.round(3).astype(object).where(rows.notna(), "not measured").to_html(index=False)
        lead = f"<p><b>{results.leading}</b>: {escape(results.sentence)}</p>"
        if (audit := results.audit) and audit.sentence:
            lead = (
                f"<p>Audited: <b>{audit.leading}</b>: {escape(audit.sentence)}</p><p>By the judge:</p>{lead}"
            )
        return f"{lead}{table}"

    @property
    def record(self) -> RunRecord:
        return read_record(self.path)

    def generations(self) -> list[Generation]:
        return with_pending_labels(self.path, self._rows.generations(), self.record.setup.judge)

    def scores(self) -> list[Score]:
        return self._rows.scores()

    def results(self) -> Results:
        """Computed from the stored rows, never read from `results.json`."""
        return self.results_of(self.generations())

    def results_of(self, generations: Sequence[Generation]) -> Results:
        """For a caller that needs the replies too, and so reads them once."""
        stored = read_audits(self.path)
        audits, labels = stored.audits if stored else [], read_audit_labels(self.path)
        inputs = self.record, list(generations), self.scores(), audits, labels
        if not self._concluded or self._concluded[0] != inputs:
            self._concluded = inputs, conclude(*inputs)
        return self._concluded[1].model_copy(deep=True)

    @property
    def verdict(self) -> Verdict:
        return self.results().verdict

    @property
    def behaviour(self) -> Verdict:
        """The verdict on replies alone."""
        return self.results().behaviour

    def to_pandas(self, table: Literal["replies", "results"] = "replies") -> "DataFrame":
        """A row for each reply, or for each condition with the columns of `table.csv`."""
        import pandas

        if table == "replies":
            return pandas.DataFrame([row.model_dump() for row in self.generations()])
        if table == "results":
            return self.results().to_pandas()
        raise SettingsError(f"A run has no table {table!r}. Choose from: replies, results.")
