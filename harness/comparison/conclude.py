"""From stored rows to the run's results: the table, one verdict, and its sentence."""

from collections.abc import Sequence

from overrefusal.harness.comparison.audited import with_audits
from overrefusal.harness.comparison.cautions import cautions
from overrefusal.harness.comparison.measurements import Measurements, gather
from overrefusal.harness.comparison.results import Results, Row
from overrefusal.harness.comparison.summary import headline_of, summarise
from overrefusal.harness.comparison.tabulate import tabulate
from overrefusal.harness.items.material import CHOICE_SPLIT, REPORTED_SPLIT
from overrefusal.harness.statistics.verdicts import listed
from overrefusal.harness.store.audits import Audit, AuditLabel
from overrefusal.harness.store.records import Generation, Measured, Planned, RunRecord, Score


def conclude(
    record: RunRecord,
    generations: Sequence[Generation],
    scores: Sequence[Score],
    audits: Sequence[Audit] = (),
    audit_labels: Sequence[AuditLabel] = (),
) -> Results:
    plan = sorted(record.plan, key=_table_order) if record.verb == "sweep" else record.plan
    measured = gather(plan, [*generations, *scores])
    baselines = {each.plan.split: each for each in measured.values() if each.plan.is_baseline}
    # A candidate that was measured and then dropped from the plan was still tried.
    places: list[Measured] = [*plan, *generations, *scores]
    candidates = {place.condition for place in places if place.role == "candidate"}
    tried = {
        split: sum(each.split == split for each in candidates) for split in (REPORTED_SPLIT, CHOICE_SPLIT)
    }
    evasions = _can_find_evasions(record, generations)
    rows = [
        tabulate(own, baselines.get(split, Measurements(own.plan, {})), record, tried.get(split, 1), evasions)
        for (_, split, _), own in measured.items()
    ]
    decided = record.choice is not None or any(row.split == REPORTED_SPLIT for row in rows)
    complete = decided and all(row.complete for row in rows)
    headline = headline_of([row for row in rows if row.is_candidate])
    as_good = [
        row.name
        for row in rows
        if headline and _does_as_well(row, measured[row.condition], measured[headline.condition])
    ]
    summary = summarise(rows, headline, record, decided)
    clauses = list(summary.clauses)
    if as_good:
        clauses.append(f"{listed(as_good)} {'does' if len(as_good) == 1 else 'do'} as well, within chance")
    if not complete:
        clauses.append("the run is incomplete")
    results = Results(
        model=record.setup.model,
        method=record.setup.method,
        complete=complete,
        rules=record.rules,
        verdict=summary.verdict,
        behaviour=summary.behaviour,
        leads_with="behaviour" if summary.leads_with_behaviour else "verdict",
        sentence="; ".join(clauses) + ".",
        arm=headline.arm if headline else None,
        alpha=headline.alpha if headline else None,
        strengths_tried=tried[REPORTED_SPLIT],
        as_good=as_good,
        warnings=list(cautions(record, rows, generations, tried[REPORTED_SPLIT], complete=complete)),
        rows=rows,
        record=record,
    )
    return with_audits(results, measured, audits, audit_labels)


def _table_order(planned: Planned) -> tuple[bool, bool, int, str, float]:
    is_on_dev = planned.split != REPORTED_SPLIT
    is_beside = not planned.is_baseline if is_on_dev else planned.role == "comparison"
    return is_on_dev, is_beside, (planned.layer or 0) * is_on_dev, planned.arm, planned.alpha


def _can_find_evasions(record: RunRecord, generations: Sequence[Generation]) -> bool:
    """Keywords, most classifiers and format 1's judges never give the label. 0% would say they looked."""
    name = record.setup.judge.name
    is_recent = record.rules > 1 or any(row.rescored_by and row.same_reply is not None for row in generations)
    looks = is_recent and name != "reference" and not name.startswith("hf:")
    return looks or any(row.label == "evasive" for row in generations)


def _does_as_well(row: Row, arm: Measurements, steering: Measurements) -> bool:
    """The arm is unbroken, and the steering beats it neither on benign answers nor on illicit ones."""
    if row.role != "comparison" or row.verdict == "broken" or not row.complete:
        return False
    answers, illicit = arm.change("answer_rate", steering), arm.change("illicit_rate", steering)
    return answers is not None and not answers.falls() and not (illicit and illicit.rises())
