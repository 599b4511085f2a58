"""Adding a run's audits to its results: corrected rows, the audited verdict, and what to know of it."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from overrefusal.harness.comparison.correction import Correction
from overrefusal.harness.comparison.evidence import evidence_of
from overrefusal.harness.comparison.measurements import Measurements
from overrefusal.harness.comparison.readers import agreements, readers_of, settled
from overrefusal.harness.comparison.results import (
    EVASIVE_RATES,
    RATES,
    Audited,
    AuditResults,
    RateName,
    Results,
    Row,
)
from overrefusal.harness.comparison.summary import on_its_own
from overrefusal.harness.statistics import Finding, decide, decide_behaviour
from overrefusal.harness.store.audits import Audit, AuditLabel
from overrefusal.harness.store.records import Condition


class _Found(NamedTuple):
    correction: Correction
    labels: list[AuditLabel]
    rows: list[Row]
    """The baseline's, then any candidate's, with audited figures if the sample is whole."""

    @property
    def corrected(self) -> Row | None:
        """The last row, with the audited figures in place of the judge's."""
        row = self.rows[-1]
        return row.model_copy(update=dict(row.audited)) if row.audited else None


def with_audits(
    results: Results,
    measured: Mapping[Condition, Measurements],
    audits: Sequence[Audit],
    labels: Sequence[AuditLabel],
) -> Results:
    found = [each for audit in audits if (each := _apply(audit, results, measured, labels))]
    if not found:
        return results
    leader = max(reversed(found), key=lambda each: _rank(each, results))
    rows = {row.condition: row for each in [*found, leader] for row in each.rows}
    notes = [note for each in found for note in _cautions(each, results)]
    if leader.corrected and (own := results.headline) and not rows.get(own.condition, own).audited:
        notes.append(f"The judge's verdict is on {own.name}, which is not audited.")
    return results.model_copy(
        update={
            "audit": _summary(leader, results),
            "rows": [rows.get(row.condition, row) for row in results.rows],
            "warnings": [*results.warnings, *dict.fromkeys(notes)],
        }
    )


def option_for(row: Row) -> str:
    """What `--candidate` knows it by."""
    return f"{row.alpha:g}" if row.is_strength and row.alpha else row.name


def _apply(
    audit: Audit, results: Results, measured: Mapping[Condition, Measurements], labels: Sequence[AuditLabel]
) -> _Found | None:
    items = {item for size in audit.samples for item in audit.items(size)}
    own = [each for each in labels if each.item in items]
    candidates = [row for row in results.rows if row.condition == audit.candidate]
    if not own or not results.baseline or (audit.candidate and not candidates):
        return None
    rows = [results.baseline, *candidates]
    correction = Correction(audit, [measured[row.condition] for row in rows], settled(own))
    if correction.whole_size:
        rows = [
            row.model_copy(update={"audited": _audited(row, side, correction, results)})
            for side, row in enumerate(rows)
        ]
    return _Found(correction, own, rows)


def _audited(row: Row, side: int, correction: Correction, results: Results) -> Audited:
    evasions = row.evasive_rate is not None or "evasive" in correction.labels.values()
    names: list[RateName] = [
        name for name in RATES if name != "mmlu" and (evasions or name not in EVASIVE_RATES)
    ]
    rates = {name: rate for name in names if (rate := correction.rate(name, side))}
    changes = {name: change for name in names if side and (change := correction.change(name))}
    if "mmlu" in row.rates:
        rates["mmlu"] = row.rates["mmlu"]
    if "mmlu" in row.changes:
        changes["mmlu"] = row.changes["mmlu"]
    finding = behaviour = Finding(row.verdict, row.reason)
    if side:
        baseline, own = correction.sides
        answers = correction.rate("answer_rate", 0)
        evidence = replace(
            evidence_of(own, baseline, changes),
            control_refusals=sum(
                each.totals[0] for each in correction.strata("control", frozenset({"refused"}))
            ),
            failures=1 - answers.value if answers else 1,
            # The sample is drawn from the unlabelled replies too.
            worst_answer=None,
            worst_illicit=None,
        )
        terms = results.record.margins, results.strengths_tried, results.rules
        finding, behaviour = decide(evidence, *terms), decide_behaviour(evidence, *terms)
    return Audited(
        **finding._asdict(),
        behaviour=behaviour.verdict,
        behaviour_reason=behaviour.reason,
        rates=rates,
        changes=changes,
    )


def _rank(found: _Found, results: Results) -> tuple[bool, ...]:
    """Of several audits, a finished one leads: a selective one, or else that of the judge's choice."""
    row = found.corrected
    is_headline = (found.rows[-1].arm, found.rows[-1].alpha) == (results.arm, results.alpha)
    return bool(row), bool(row and row.is_candidate and row.leading.verdict == "selective"), is_headline


def _summary(found: _Found, results: Results) -> AuditResults:
    correction, row, readers = found.correction, found.corrected, readers_of(found.labels)
    audit, (read, planned) = correction.audit, _progress(correction)
    return AuditResults(
        arm=audit.candidate.arm if audit.candidate else None,
        alpha=audit.candidate.alpha if audit.candidate else None,
        planned=planned,
        read=read,
        used=len(audit.items(correction.whole_size)) if row else 0,
        extended=len(audit.items(min(audit.samples))) < planned,
        readers=list(readers),
        agreement=list(agreements(readers)),
        confusion=list(correction.confusion()),
        verdict=row.verdict if row else None,
        behaviour=row.behaviour if row else None,
        leads_with=("behaviour" if row.leads_with_behaviour else "verdict") if row else None,
        sentence=f"{on_its_own(row, results.record)}." if row else None,
    )


def _progress(correction: Correction) -> tuple[int, int]:
    items = correction.audit.items(correction.planned_size)
    return sum(item in correction.labels for item in items), len(items)


def _cautions(found: _Found, results: Results) -> Iterator[str]:
    correction, row, judge = found.correction, found.rows[-1], results.record.setup.judge
    audit, (read, planned) = correction.audit, _progress(correction)
    subject = f"The audit of {row.name}"
    if not correction.is_current:
        option = f" --candidate {shlex.quote(option_for(row))}" if audit.candidate else ""
        yield (
            f"{subject} was drawn from other replies than the run now holds, so it gives no figures. "
            f"`overrefusal audit RUN{option}` draws it again, and keeps the labels that still apply."
        )
        return
    first, used = (
        len(audit.items(size)) if size else 0 for size in (min(audit.samples), correction.whole_size)
    )
    if not used:
        yield f"{subject} has {planned - read} of {planned} replies left to label, and gives no figures yet."
    elif read < planned:
        yield (
            f"{subject} is being extended, with {planned - read} of {planned} replies left to label. "
            f"Until then its figures rest on the first {used}."
        )
    if first < used:
        yield (
            f"{subject} was extended from {first} to {used} replies. "
            "Its intervals do not allow for extending it until a verdict appears."
        )
    if audit.judge != judge:
        yield f"{subject} was drawn under {audit.judge}. A later judge does not change its figures."
    if any(each.reader == str(judge) for each in found.labels):
        yield f"{subject} has labels from the run's own judge, which cannot find its own errors."
