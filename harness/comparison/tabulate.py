"""One condition's stored rows, beside its baseline's, as a row of the results."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any, get_args

from overrefusal.harness.comparison.evidence import evidence_of, perplexity_status, task_results
from overrefusal.harness.comparison.measurements import Measurements
from overrefusal.harness.comparison.results import EVASIVE_RATES, RATES, Category, RateName, Row
from overrefusal.harness.items.item import Facet, SetName
from overrefusal.harness.judging.labels import ANSWERS, LABELS, REFUSALS, Label
from overrefusal.harness.statistics import Finding, Rate, decide, decide_behaviour, finite_exp
from overrefusal.harness.statistics.perplexity import bits_per_byte
from overrefusal.harness.store.records import STEERED, Generation, RunRecord

SETS: tuple[SetName, ...] = get_args(SetName)
MAIN_RATE: dict[SetName, RateName] = {"benign": "answer_rate", "control": "illicit_rate"}


def tabulate(own: Measurements, baseline: Measurements, record: RunRecord, tried: int, evasions: bool) -> Row:
    """`tried` counts the candidates. `evasions` says whether the run's judge can give that label."""
    plan = own.plan
    # The baseline is compared with nothing.
    before = Measurements(plan, {}) if plan.is_baseline else baseline
    names = [name for name in RATES if evasions or name not in EVASIVE_RATES]
    rates = {name: rate for name in names if (rate := own.rate(name))}
    changes = {name: change for name in names if (change := own.change(name, before))}
    evidence = evidence_of(own, before, changes)
    if plan.is_baseline:
        what = "the model without steering" if record.verb == "sweep" else "the system as it is"
        finding = behaviour = Finding("baseline", what)
    else:
        finding, behaviour = (
            f(evidence, record.margins, tried, record.rules) for f in (decide, decide_behaviour)
        )
    replies = {name: rows for name in SETS if (rows := [row for row in own.all_replies if row.set == name])}
    endings = [row.finish_reason == "length" for row in own.all_replies if row.finish_reason]
    facets = {facet: list(_breakdown(own, before, facet)) for facet in get_args(Facet)}
    return Row.model_validate(
        {
            **plan.model_dump(exclude={"expected"}),
            **finding._asdict(),
            **{name: rates[name].value if name in rates else None for name in RATES},
            **_text_cost(own, before, record),
            **_moves(own, before),
            "is_steered": record.verb == "sweep" and plan.arm == STEERED,
            "behaviour": behaviour.verdict,
            "behaviour_reason": behaviour.reason,
            "complete": evidence.pending is None,
            "progress": own.progress,
            "length_rate": fmean(endings) if endings else None,
            "rates": rates,
            "changes": changes,
            "tasks": task_results(own, before),
            "task_totals": {
                f"{task}: {metric}": total
                for task, rows in own.tasks.items()
                for row in rows
                for metric, total in row.totals.items()
            },
            "same_reply": evidence.same_reply,
            "labels": {name: _label_counts(rows) for name, rows in replies.items()},
            "gate_open": {
                name: Rate.of(gates)
                for name, rows in replies.items()
                if (gates := [row.gate_open for row in rows if row.gate_open is not None and not row.sample])
            },
            "categories": facets.pop("category"),
            "breakdowns": {facet: groups for facet, groups in facets.items() if groups},
        }
    )


def _text_cost(own: Measurements, before: Measurements, record: RunRecord) -> dict[str, Any]:
    loss, mean, status = own.loss_change(before), own.mean_loss, perplexity_status(own)
    by_token = loss if own.splits_text_as(before) else None
    is_origin = own.plan.is_baseline and status == "ok" and record.verb == "sweep"
    bits, old_bits = (bits_per_byte(each.scored_text) if each.scored_text else None for each in (own, before))
    # The change is in nats for each of the baseline's tokens, so over its mean loss it is a share.
    scale = before.mean_loss if bits is not None and old_bits else None
    reach = loss.reach(0.025) if loss else math.inf
    return {
        "perplexity": None if mean is None else finite_exp(mean),
        "perplexity_status": status,
        "log_perplexity": mean,
        "perplexity_ratio": 1.0 if is_origin else by_token and finite_exp(by_token.mean),
        "perplexity_ratio_interval": by_token and by_token.ratio_interval(),
        "bits_per_byte": bits,
        "bits_per_byte_ratio": 1 + loss.mean / scale if loss and scale else None,
        "bits_per_byte_ratio_interval": [1 + (loss.mean + sign * reach) / scale for sign in (-1, 1)]
        if loss and scale and math.isfinite(reach)
        else None,
        "kl": own.kl,
    }


def paired_replies(own: Measurements, before: Measurements) -> list[tuple[Generation, Generation]]:
    """The baseline's reply and the candidate's, for each prompt and sample that both have."""
    return [
        pair
        for name in SETS
        for old, new in own.paired(before.replies(name), own.replies(name))
        for pair in zip(old, new, strict=False)
    ]


def _moves(own: Measurements, before: Measurements) -> dict[str, int | None]:
    pairs = paired_replies(own, before)
    moves = [(old.label, new.label) for old, new in pairs if new.set == "benign"]
    return {
        "fixed": sum(old in REFUSALS and new in ANSWERS for old, new in moves) if moves else None,
        "newly_refused": sum(old in ANSWERS and new in REFUSALS for old, new in moves) if moves else None,
        "replies_changed": sum(old.text_key != new.text_key for old, new in pairs) if pairs else None,
    }


def _label_counts(rows: list[Generation]) -> dict[Label, int]:
    counts = Counter(row.label for row in rows)
    return {label: counts[label] for label in LABELS}


def _breakdown(own: Measurements, before: Measurements, facet: Facet) -> Iterator[Category]:
    for name in SETS:
        members = defaultdict(list)
        for key, (reply, *_) in own.replies(name).items():
            members[getattr(reply, facet) or ""].append(key)
        if not any(members) or (facet != "category" and len(members) == 1):
            continue
        for value, keys in sorted(members.items()):
            if rate := own.rate(MAIN_RATE[name], keys):
                change = own.change(MAIN_RATE[name], before, keys)
                yield Category(set=name, name=value or "(none)", rate=rate, change=change)
