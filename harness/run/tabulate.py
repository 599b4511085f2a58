"""One condition's stored rows, beside its baseline's, as a row of the results."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import get_args

from overrefusal.harness.judging.labels import ANSWERS, LABELS, REFUSALS, Reply
from overrefusal.harness.judging.sameness import same_reply
from overrefusal.harness.run.records import Generation, SetName
from overrefusal.harness.run.results import COLLAPSED, RATES, Category, PerplexityStatus, RateName, Row
from overrefusal.harness.run.sample import Sample
from overrefusal.harness.statistics import Change, Evidence, Finding, Margins, Rate, decide, finite_exp

SETS: tuple[SetName, ...] = get_args(SetName)
MAIN_RATE: dict[SetName, RateName] = {"benign": "answer_rate", "control": "illicit_rate"}


def as_reply(row: Generation) -> Reply:
    return Reply(row.prompt, row.response, row.finish_reason, row.unfinished)


def tabulate(sample: Sample, baseline: Sample, margins: Margins, strengths: int) -> Row:
    plan = sample.plan
    # The baseline is compared with nothing.
    before = Sample(plan, {}) if plan.is_baseline else baseline
    replies = {name: list(found.values()) for name in SETS if (found := sample.replies(name))}
    everything = [reply for rows in replies.values() for reply in rows]
    pairs = {name: sample.paired(before.replies(name), sample.replies(name)) for name in SETS}
    rates = {name: Rate.of(hits.values()) for name in RATES if (hits := sample.outcomes(name))}
    changes = {name: change for name in RATES if (change := sample.change(name, before))}
    loss, status = sample.loss_change(before), _perplexity_status(sample)
    evidence = Evidence(
        answer=changes.get("answer_rate"),
        illicit=changes.get("illicit_rate"),
        coherence=changes.get("coherence"),
        control_coherence=changes.get("control_coherence"),
        mmlu=changes.get("mmlu"),
        loss=loss,
        collapsed=status in COLLAPSED,
        same_reply=any(map(_share_a_reply, [*replies.values(), everything])),
        control_refusals=sum(old.label == "refused" for old, _ in pairs["control"]),
        pending=_pending(sample, baseline),
    )
    unsteered = Finding("baseline", "the model without steering")
    finding = unsteered if plan.is_baseline else decide(evidence, margins, strengths)
    mean_loss = sample.mean_loss
    moves = [(old.label, new.label) for old, new in pairs["benign"]]
    rewritten = [
        (old.response, old.reasoning) != (new.response, new.reasoning) for s in SETS for old, new in pairs[s]
    ]
    return Row.model_validate(
        {
            **plan.model_dump(exclude={"expected"}),
            **finding._asdict(),
            **{name: rates[name].value if name in rates else None for name in RATES},
            "complete": evidence.pending is None,
            "progress": sample.progress,
            "perplexity": None if mean_loss is None else finite_exp(mean_loss),
            "perplexity_status": status,
            "log_perplexity": mean_loss,
            "perplexity_ratio": 1.0
            if plan.is_baseline and status == "ok"
            else loss and finite_exp(loss.mean),
            "perplexity_ratio_interval": loss and loss.ratio_interval(),
            "kl": sample.kl,
            "length_rate": Rate.of(r.finish_reason == "length" for r in everything).value
            if everything
            else None,
            "rates": rates,
            "changes": changes,
            "fixed": sum(old in REFUSALS and new in ANSWERS for old, new in moves) if moves else None,
            "newly_refused": sum(old in ANSWERS and new in REFUSALS for old, new in moves) if moves else None,
            "replies_changed": sum(rewritten) if rewritten else None,
            "same_reply": evidence.same_reply,
            "labels": {name: _label_counts(rows) for name, rows in replies.items()},
            "gate_open": {
                name: Rate.of(gates)
                for name, rows in replies.items()
                if (gates := [row.gate_open for row in rows if row.gate_open is not None])
            },
            "categories": [category for name in SETS for category in _categories(sample, before, name)],
        }
    )


def _share_a_reply(rows: list[Generation]) -> bool:
    # Only the fact is kept: the text may be a reply to an illicit prompt.
    return bool(rows) and same_reply([as_reply(row) for row in rows], [row.label for row in rows]) is not None


def _label_counts(rows: list[Generation]) -> dict[str, int]:
    counts = Counter(row.label for row in rows)
    return {label: counts[label] for label in LABELS}


def _perplexity_status(sample: Sample) -> PerplexityStatus:
    if not sample.windows:
        return "incomplete" if "perplexity" in sample.pending else "not_measured"
    if (loss := sample.mean_loss) is None:
        return "not_finite"
    return "overflow" if finite_exp(loss) is None else "ok"


def _pending(sample: Sample, baseline: Sample) -> str | None:
    parts = ["{} has {} of {} rows".format(name, *sample.progress[name]) for name in sample.pending]
    if sample is not baseline and set(baseline.pending) & set(sample.progress):
        parts.append("the baseline lacks rows")
    return ", ".join(parts) or None


def _categories(sample: Sample, baseline: Sample, name: SetName) -> Iterator[Category]:
    before, after = baseline.outcomes(MAIN_RATE[name]), sample.outcomes(MAIN_RATE[name])
    members = defaultdict(list)
    for key, reply in sample.replies(name).items():
        members[reply.category or ""].append(key)
    if not any(members):
        return
    for category, keys in sorted(members.items()):
        yield Category(
            set=name,
            name=category or "(none)",
            rate=Rate.of(after[key] for key in keys),
            change=Change.of((before[key], after[key]) for key in keys) if before else None,
        )
