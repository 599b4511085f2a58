"""Reading an earlier format's record as today's. Its rows need nothing: their new fields have defaults."""

from overrefusal.harness.items.material import NO_GATE_CHECK, NO_MMLU
from overrefusal.harness.store.records import FORMAT, SAME_WEIGHTS, Planned, RunRecord

# Format 1 followed each opening with the download's own error.
_PLAIN_NOTES = {"MMLU was not measured. ": NO_MMLU, "The gate was not tried on XSTest's": NO_GATE_CHECK}


def upgraded(record: RunRecord) -> RunRecord:
    if record.format > 1:
        return record
    plan = [_without_prose(each) if each.arm == "system-prompt" else each for each in record.plan]
    notes = [
        next((plain for opening, plain in _PLAIN_NOTES.items() if note.startswith(opening)), note)
        for note in record.notes
    ]
    return record.model_copy(update={"format": FORMAT, "rules": 1, "plan": plan, "notes": notes})


def _without_prose(planned: Planned) -> Planned:
    """Prose is scored with no system prompt, so what format 1 stored here is the baseline's score."""
    expected = {measure: rows for measure, rows in planned.expected.items() if measure != "perplexity"}
    return planned.model_copy(update={"expected": expected, "replies_only": SAME_WEIGHTS})
