"""Noticing that a run has lost rows since its report was written."""

import json
from pathlib import Path

from overrefusal.errors import RunError
from overrefusal.harness.comparison.results import Results
from overrefusal.harness.report.ownership import ours
from overrefusal.harness.store.records import MEASURE_OF_SET, Condition, Measure
from overrefusal.harness.store.rows import GENERATIONS, SCORES


def refuse_lost_rows(folder: Path, results: Results) -> None:
    """The earlier report may be all that is left of them."""
    if results.complete:
        return
    earlier = _reported_rows(folder)
    lacking = {
        measure
        for row in results.rows
        for measure, (stored, planned) in row.progress.items()
        if stored < (planned if earlier is None else earlier.get((row.condition, measure), 0))
    }
    if lacking:
        files = sorted({GENERATIONS if m in MEASURE_OF_SET.values() else SCORES for m in lacking})
        raise RunError(
            f"{folder} has lost rows of {' and '.join(files)} since its report was written, so nothing was "
            f"changed. Restore them, or measure them again: {results.record.command}"
        )


def _reported_rows(folder: Path) -> dict[tuple[Condition, Measure], int] | None:
    """None if there is a report, and nothing to say what it rested on."""
    try:
        return {
            (Condition(row["arm"], row["split"], row["alpha"]), measure): int(stored)
            for row in json.loads((folder / "results.json").read_bytes())["rows"]
            for measure, (stored, _) in row["progress"].items()
        }
    except (OSError, ValueError, LookupError, TypeError):
        return None if ours([*folder.glob("table.*"), folder / "report.html"]) else {}
