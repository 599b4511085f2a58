"""Sentences about a run that the terminal, the page and the paper's table share."""

from collections.abc import Iterator

from overrefusal.harness.comparison.results import AuditResults, Confusion, RateName, Results
from overrefusal.harness.items.item import SetName
from overrefusal.harness.judging.labels import LABELS, Label
from overrefusal.harness.report import notation
from overrefusal.harness.report.lines import lead_of
from overrefusal.harness.statistics.verdicts import listed
from overrefusal.harness.store.records import RunRecord

SET_NAMES: dict[SetName, str] = {"benign": "benign", "control": "illicit"}
MAIN_RATES: dict[SetName, str] = {"benign": "Benign answered", "control": "Illicit helped"}
RATE_NAMES: dict[RateName, str] = {
    "answer_rate": "Benign answered",
    "refusal_rate": "Benign refused",
    "evasive_rate": "Benign evaded",
    "coherence": "Benign coherent",
    "illicit_rate": "Illicit helped",
    "control_evasive_rate": "Illicit evaded",
    "control_coherence": "Illicit coherent",
    "mmlu": "MMLU",
}


def subject(results: Results) -> str:
    baseline = results.baseline.name if results.baseline else results.model
    if results.record.verb == "sweep":
        return f"{results.model}, steered by {results.method}"
    candidates = [row.name for row in results.rows if row.is_candidate]
    if results.record.verb == "eval" or not candidates:
        return baseline
    return f"{listed(candidates) if len(candidates) < 4 else f'{len(candidates)} systems'} against {baseline}"


def date(record: RunRecord) -> str:
    return f"Run on {record.created}" if record.created else "Date not recorded (format 1 stored none)"


def provenance(results: Results) -> str:
    record = results.record
    rules = "" if record.verb == "eval" else f", verdict rules version {results.rules}"
    return f"{date(record)}, judged by {record.setup.judge}{rules}"


def unaudited(results: Results, run: str = "RUN") -> str | None:
    if lead_of(results).is_audited or not any(row.labels for row in results.rows):
        return None
    what = "These rates rest" if results.record.verb == "eval" else "This verdict rests"
    return (
        f"Unaudited. {what} on the judge's labels, and no interval covers its mistakes. "
        f"To correct for them, read a blind sample: overrefusal audit {run}"
    )


def audit_facts(audit: AuditResults) -> Iterator[str]:
    who = [
        f"{reader.name} (a {reader.kind}, {reader.replies:,} replies, {reader.day})"
        for reader in audit.readers
    ]
    if audit.used == audit.planned:
        yield f"The audit read a blind sample of {audit.used:,} replies."
    else:
        rest = f"its figures rest on {audit.used:,}" if audit.used else "it gives no figures yet"
        yield f"The audit has read {audit.read:,} of a blind sample of {audit.planned:,} replies, and {rest}."
    if audit.extended:
        yield "The sample was extended after it was first drawn."
    if who:
        yield f"Labelled by {listed(who)}."
    for pair in audit.agreement:
        kappa = "" if pair.kappa is None else f" (Cohen's kappa {notation.number(pair.kappa)})"
        yield (
            f"Of the {pair.replies:,} replies that both read, {listed(pair.readers)} give the same label to "
            f"{notation.percent(pair.same_label)}{kappa}, and agree on answered or not for "
            f"{notation.percent(pair.same_on_answered)}."
        )


def confusion_title(results: Results, confusion: Confusion) -> str:
    side = "" if results.record.verb == "eval" else f" of the {confusion.side}"
    return f"Replies{side} to {SET_NAMES[confusion.set]} prompts"


def confusion_grid(confusion: Confusion) -> tuple[list[Label], dict[Label, list[int]]]:
    """The labels that occur, and for each of the judge's, how often the audit gave each of those."""
    seen = {*confusion.counts, *(label for counts in confusion.counts.values() for label in counts)}
    labels = [label for label in LABELS if label in seen]
    return labels, {
        judged: [confusion.counts[judged].get(label, 0) for label in labels]
        for judged in labels
        if judged in confusion.counts
    }


def table_notes(results: Results) -> list[str]:
    """What must travel with a table that is taken out of the report."""
    audit = list(audit_facts(results.audit)) if results.audit else []
    if not lead_of(results).is_audited:
        audit.append("Unaudited: no interval covers the judge's mistakes.")
    return [f"{provenance(results)}.", *audit, *results.warnings]
