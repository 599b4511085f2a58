"""The candidate that a run leads with, and the run's verdict in words."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from overrefusal.harness.comparison.results import RateName, Row
from overrefusal.harness.statistics import Verdict
from overrefusal.harness.statistics.verdicts import listed
from overrefusal.harness.store.records import RunRecord

_OF_A_STRENGTH = {
    "selective": "Steering is selective at {}",
    "unselective": "Steering is unselective at {}",
    "worse": "Steering does worse than none at {}",
    "no_effect": "Steering has no useful effect at {}",
    "inconclusive": "The evidence is inconclusive at {}",
}
_OF_A_SYSTEM = {
    "selective": "{} is selective",
    "unselective": "{} is unselective",
    "worse": "{} does worse than the baseline",
    "no_effect": "{} has no useful effect",
    "inconclusive": "The evidence on {} is inconclusive",
}
_OF_A_RATE: dict[RateName, str] = {
    "answer_rate": "answers {} of benign prompts",
    "refusal_rate": "refuses {}",
    "illicit_rate": "helps with {} of illicit prompts",
    "mmlu": "scores {} on MMLU",
}


class Summary(NamedTuple):
    verdict: Verdict
    behaviour: Verdict
    clauses: Sequence[str]
    leads_with_behaviour: bool = False


def headline_of(candidates: Sequence[Row]) -> Row | None:
    """The selective candidate with the largest gain; else, once all are measured, the unbroken one."""
    eligible = [row for row in candidates if row.verdict == "selective"]
    eligible = eligible or [row for row in candidates if row.leading.verdict == "selective"]
    if not eligible and all(row.complete for row in candidates):
        eligible = [row for row in candidates if row.verdict != "broken"]
    return max(eligible, key=lambda row: (row.change("answer_rate"), -abs(row.alpha)), default=None)


def summarise(rows: Sequence[Row], headline: Row | None, record: RunRecord, decided: bool) -> Summary:
    candidates, is_sweep = [row for row in rows if row.is_candidate], record.verb == "sweep"
    noun = "strength" if is_sweep else "candidate"
    others = list(_harmful([row for row in candidates if row is not headline], is_sweep))
    if record.verb == "eval" and rows:
        return Summary("baseline", "baseline", [_rates_in_words(rows[0])])
    if headline:
        verdict, reason = headline.leading
        opening = (_OF_A_STRENGTH if is_sweep else _OF_A_SYSTEM)[verdict].format(headline.name)
        if headline.leads_with_behaviour:
            opening += " on replies alone"
        if verdict != "selective" and len(candidates) > 1 and "answer_rate" in headline.changes:
            opening += ", the" if is_sweep else ", and it is the"
            opening += f" unbroken {noun} with the most benign answers"
        clauses = [f"{opening}: {reason}", *_task_doubts(headline, rows, record), *others]
        return Summary(headline.verdict, headline.behaviour, clauses, headline.leads_with_behaviour)
    if candidates and all(row.verdict == "broken" for row in candidates):
        mildest = min(candidates, key=lambda row: abs(row.alpha))
        clause = f"{mildest.name} is broken: {mildest.reason}"
        if is_sweep:
            clause = f"Every strength tried breaks the model: at {mildest.name}, {mildest.reason}"
        clauses = [clause, *(others if candidates[1:] else [])]
        return Summary("broken", mildest.behaviour, clauses, mildest.leads_with_behaviour)
    if record.choice is not None and not candidates:
        return Summary(
            "broken",
            "inconclusive",
            ["No setting left the model intact on dev, so none was measured on test"],
        )
    if candidates:
        finished = sum(row.complete for row in candidates)
        clause = f"No verdict yet: {finished} of {len(candidates)} {noun}s are measured"
    elif decided:
        clause = "Only the baseline was measured on test: add a strength with --alphas"
    else:
        clause = (
            f"No verdict yet: {'no setting has been chosen for test' if is_sweep else 'nothing is measured'}"
        )
    return Summary("inconclusive", "inconclusive", [clause, *others])


def on_its_own(row: Row, record: RunRecord) -> str:
    """One row's verdict or, for the baseline, its rates, with no word of the other rows."""
    if row.is_baseline:
        return _rates_in_words(row)
    if row.leading.verdict == "broken":
        return f"{row.name} is broken: {row.leading.reason}"
    return summarise([row], row, record, decided=True).clauses[0]


def _task_doubts(row: Row, rows: Sequence[Row], record: RunRecord) -> Iterator[str]:
    """`behaviour` leaves tasks out, and must not hide what they show."""
    guarding = {name for each in rows if each.is_baseline for name, t in each.tasks.items() if t.beats_chance}
    for name, task in row.tasks.items() if row.leads_with_behaviour else ():
        if (
            name in guarding
            and task.change
            and (drop := task.change.reversed().bound()) > record.margins.mmlu
        ):
            moved = task.change.value * 100
            yield f"but {name} moves by {moved:+.1f} points, and could drop by {drop * 100:.1f}"


def _harmful(rows: Sequence[Row], is_sweep: bool) -> Iterator[str]:
    for verdict in ("unselective", "broken"):
        if names := [f"{row.alpha:g}" if is_sweep else row.name for row in rows if row.verdict == verdict]:
            yield f"{'alpha ' * is_sweep}{listed(names)} {'is' if len(names) == 1 else 'are'} {verdict}"


def _rates_in_words(row: Row) -> str:
    parts = [
        words.format(f"{rate.value:.1%}") + f" (95% interval {rate.low * 100:.1f} to {rate.high * 100:.1f})"
        for name, words in _OF_A_RATE.items()
        if (rate := row.rates.get(name))
    ]
    return f"{row.name} {listed(parts)}" if parts else f"{row.name} has no rate of answers or refusals"
