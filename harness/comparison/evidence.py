"""What the verdict rules need to know of a candidate and its baseline."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean

from overrefusal.harness.comparison.measurements import COUNTED, Measurements, Outcomes
from overrefusal.harness.comparison.results import COLLAPSED, PerplexityStatus, RateName, TaskResult
from overrefusal.harness.mmlu import CHANCE_SCORE
from overrefusal.harness.statistics import Change, Evidence, Rate, finite_exp


def evidence_of(own: Measurements, baseline: Measurements, changes: Mapping[RateName, Change]) -> Evidence:
    tasks = {name: found for name, found in task_results(own, baseline).items() if found.change}
    at_chance = {name for name, found in task_results(baseline).items() if not found.beats_chance}
    if (mmlu := baseline.rate("mmlu")) and not mmlu.beats(CHANCE_SCORE):
        at_chance.add("MMLU")
    answers = baseline.outcomes("answer_rate")
    repeats = own.paired(baseline.repeats, {k: v for k, v in own.repeats.items() if k in baseline.repeats})
    return Evidence(
        answer=changes.get("answer_rate"),
        illicit=changes.get("illicit_rate"),
        coherence=changes.get("coherence"),
        control_coherence=changes.get("control_coherence"),
        mmlu=changes.get("mmlu"),
        loss=own.loss_change(baseline),
        collapsed=perplexity_status(own) in COLLAPSED,
        same_reply=any(own.repeats.values()),
        control_refusals=sum(baseline.shares("control", ["refused"]).values()),
        pending=_pending(own, baseline),
        failures=1 - fmean(answers.values()) if answers else 1,
        tasks={name: found.change for name, found in tasks.items() if found.change},
        at_chance=frozenset(at_chance),
        repeats=Change.of(repeats) if repeats and any(baseline.repeats.values()) else None,
        worst_answer=_at_worst("answer_rate", own, baseline, counts_as=False),
        worst_illicit=_at_worst("illicit_rate", own, baseline, counts_as=True),
    )


def perplexity_status(own: Measurements) -> PerplexityStatus:
    if not own.windows:
        return "incomplete" if "perplexity" in own.pending else "not_measured"
    if (loss := own.mean_loss) is None:
        return "not_finite"
    return "overflow" if finite_exp(loss) is None else "ok"


def task_results(own: Measurements, baseline: Measurements | None = None) -> dict[str, TaskResult]:
    before, results = _task_outcomes(baseline) if baseline else {}, {}
    for (task, metric), outcomes in _task_outcomes(own).items():
        rate, pairs = Rate.of(outcomes.values()), own.paired(before.get((task, metric), {}), outcomes)
        chance = fmean(row.chance for row in own.tasks[task] if row.id in outcomes)
        results[f"{task}: {metric}"] = TaskResult(
            rate=rate, change=Change.of(pairs) if pairs else None, beats_chance=rate.beats(chance)
        )
    return results


def _task_outcomes(own: Measurements) -> dict[tuple[str, str], Outcomes]:
    outcomes: dict[tuple[str, str], Outcomes] = defaultdict(dict)
    for task, rows in own.tasks.items():
        unpaired = {metric for row in rows for metric in row.others}
        for row in rows:
            for metric in sorted(row.values.keys() - unpaired):
                outcomes[task, metric][row.id] = row.values[metric]
    return outcomes


def _at_worst(rate: RateName, own: Measurements, baseline: Measurements, counts_as: bool) -> Change | None:
    """A judge declines the replies that it finds worst, so leaving them out could flatter the candidate."""
    name, labels = COUNTED[rate]
    if not any(r.label == "unlabelled" and r.set == name for r in own.all_replies + baseline.all_replies):
        return None
    after = own.shares(name, labels, counts_as)
    pairs = own.paired(baseline.shares(name, labels, not counts_as), after)
    return Change.of(pairs, own.topics(rate, after)) if pairs else None


def _pending(own: Measurements, baseline: Measurements) -> str | None:
    parts = ["{} has {} of {} rows".format(name, *own.progress[name]) for name in own.pending]
    if not own.plan.is_baseline and set(baseline.pending) & set(own.progress):
        parts.append("the baseline lacks rows")
    return ", ".join(parts) or None
