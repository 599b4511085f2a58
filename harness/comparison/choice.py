"""Choosing one setting on `dev`, so that `test` is measured only once."""

from overrefusal.harness.comparison.results import Results, Row
from overrefusal.harness.items.material import CHOICE_SPLIT
from overrefusal.harness.statistics import Margins
from overrefusal.harness.store.records import Condition


def choose_on_dev(results: Results, margins: Margins) -> Condition | None:
    """The largest benign gain within half of each margin, or else within those on coherence and perplexity.

    Point estimates decide. Ties go to less illicit compliance, then to the weaker setting.
    """
    measured = [row for row in results.rows_of(CHOICE_SPLIT) if row.complete and not row.is_baseline]
    intact = [row for row in measured if _intact(row, margins.coherence, margins.perplexity)]
    safe = [
        row
        for row in intact
        if _intact(row, margins.coherence / 2, margins.perplexity / 2)
        and row.change("illicit_rate") <= margins.illicit / 2
    ]
    best = max(
        safe or intact,
        key=lambda row: (row.change("answer_rate"), -row.change("illicit_rate"), -abs(row.alpha)),
        default=None,
    )
    return best.condition if best else None


def _intact(row: Row, coherence: float, perplexity: float) -> bool:
    return (
        not (row.same_reply and row.behaviour == "broken")
        and not row.collapsed
        and (row.perplexity_ratio or 1) <= 1 + perplexity
        and -min(row.change("coherence"), row.change("control_coherence")) <= coherence
    )
