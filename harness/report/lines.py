"""A line of a table: one condition, by the judge's labels or by the audit's."""

from collections.abc import Sequence
from typing import NamedTuple

from overrefusal.harness.comparison.results import RATES, REPLY_RATES, Results, Row
from overrefusal.harness.items.material import REPORTED_SPLIT
from overrefusal.harness.statistics import Verdict


class Line(NamedTuple):
    row: Row
    results: Results
    is_audited: bool = False
    run: str = ""
    """Its name, among several."""

    @property
    def leads(self) -> bool:
        """The run's verdict is this line's."""
        lead = lead_of(self.results)
        return (
            lead.row is not None
            and lead.row.condition == self.row.condition
            and lead.is_audited == self.is_audited
        )


class Lead(NamedTuple):
    """What a run's report says first."""

    verdict: Verdict
    sentence: str
    on_replies_alone: bool
    is_audited: bool
    row: Row | None
    """The candidate that the verdict is about, or the one system of `eval`."""


def lead_of(results: Results) -> Lead:
    audit = results.audit
    if audit and audit.leading and audit.sentence:
        rows = (row for row in results.rows if row.audited and row.is_baseline == (audit.arm is None))
        chosen = (row for row in rows if row.is_baseline or (row.arm, row.alpha) == (audit.arm, audit.alpha))
        row = next(map(as_audited, chosen), None)
        on_replies_alone = audit.leads_with == "behaviour" and audit.arm is not None
        return Lead(audit.leading, audit.sentence, on_replies_alone, True, row)
    return judges_lead(results)


def judges_lead(results: Results) -> Lead:
    row = results.baseline if results.record.verb == "eval" else results.headline
    return Lead(results.leading, results.sentence, results.leads_with == "behaviour", False, row)


def as_audited(row: Row) -> Row:
    """With the audit's verdicts, rates and changes in place of the judge's."""
    assert row.audited
    rates = {name: rate for name, rate in row.rates.items() if name not in REPLY_RATES} | row.audited.rates
    changes = {name: change for name, change in row.changes.items() if name not in REPLY_RATES}
    values = {str(name): rates[name].value if name in rates else None for name in RATES}
    return row.model_copy(
        update={**dict(row.audited), **values, "rates": rates, "changes": changes | row.audited.changes}
    )


def lines_of(results: Results, split: str = REPORTED_SPLIT, run: str = "") -> list[Line]:
    """An audited condition has two, with the audit's first."""
    lines = []
    for row in results.rows_of(split):
        if row.audited:
            lines.append(Line(as_audited(row), results, True, run))
        lines.append(Line(row, results, False, run))
    return lines


def by_judge(lines: Sequence[Line]) -> list[Line]:
    """Each condition once, for what no audit changes."""
    return [line for line in lines if not line.is_audited]
