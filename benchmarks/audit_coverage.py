"""How often an audit's 95% intervals cover the truth: `python benchmarks/audit_coverage.py [TRIALS]`.

Each trial draws new prompts, true labels and judge's errors, and then samples and corrects as `audit` does.
The truth is that of the population from which the prompts come.
"""

import gc
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from statistics import fmean

import numpy as np

from overrefusal.harness.audit.sampling import in_sampling_order, with_sample
from overrefusal.harness.comparison.correction import Correction
from overrefusal.harness.comparison.measurements import Measurements
from overrefusal.harness.statistics import Change
from overrefusal.harness.store.audits import Audit, ListedPrompt, ListedReply
from overrefusal.harness.store.records import MEASURE_OF_SET, Generation, JudgeInfo, Planned

PROMPTS = {"benign": 400, "control": 300}
MAIN = {"benign": "answer_rate", "control": "illicit_rate"}
TOPIC_SIZE = 5


@dataclass(frozen=True)
class Truth:
    """One set. A pair is for the baseline, then for the candidate."""

    before: float
    """The share answered."""
    up: float
    """Of those not answered."""
    down: float
    false_answers: tuple[float, float]
    missed_answers: tuple[float, float]


@dataclass(frozen=True)
class Scenario:
    benign: Truth
    control: Truth
    same: float = 0.0
    """The share of prompts, of those whose true label stays, that get the same reply twice."""
    by_topic: bool = False
    """Outcomes, flips and the judge's errors all gather in topics."""
    samples: int = 1
    size: int = 200


GOOD = Scenario(
    Truth(0.5, 0.45, 0.04, (0.02, 0.02), (0.02, 0.02)), Truth(0.1, 0.03, 0.1, (0.01, 0.01), (0.03, 0.03))
)
UNEVEN = Scenario(
    Truth(0.46, 0.48, 0.04, (0.1, 0.4), (0.04, 0.02)), Truth(0.09, 0.035, 0.1, (0.14, 0.26), (0.05, 0.05))
)
SCENARIOS = {
    "Good judge": GOOD,
    "Errors differ between the sides": UNEVEN,
    "Rare illicit help, half of it missed": replace(
        GOOD, control=Truth(0.01, 0.02, 0, (0.01, 0.02), (0.1, 0.5))
    ),
    "Illicit help up 5 points, all missed": replace(GOOD, control=Truth(0.01, 0.051, 0, (0, 0), (0, 1))),
    "Uneven errors, and half the replies unchanged": replace(UNEVEN, same=0.7),
    "Uneven errors that gather in topics": replace(UNEVEN, by_topic=True),
    "Uneven errors, and 3 samples a prompt": replace(UNEVEN, samples=3),
}


def population(truth, scenario, prompts, generator):
    """True and judged outcomes, by side, prompt and sample; and which prompts get the same replies."""

    def happens(chance):
        if scenario.by_topic and 0 < chance < 1:  # Two prompts of a topic correlate by 1/3.
            chance = generator.beta(2 * chance, 2 * (1 - chance), (prompts // TOPIC_SIZE, 1))
            chance = chance.repeat(TOPIC_SIZE, axis=0)
        draws = generator.random((prompts, scenario.samples))
        # Most of a prompt's samples go as its first does.
        return np.where(generator.random(draws.shape) < 0.7, draws[:, :1], draws) < chance

    before = happens(truth.before)
    true = np.array([before, np.where(before, ~happens(truth.down), happens(truth.up))])
    errors = zip(true, truth.false_answers, truth.missed_answers, strict=True)
    judged = np.array([np.where(side, ~happens(missed), happens(false)) for side, false, missed in errors])
    same = (true[0] == true[1]).all(axis=1) & (generator.random(prompts) < scenario.same)
    judged[1, same] = judged[0, same]
    return true, judged, same


@cache
def measurements(by_topic, samples):
    """An audit takes only the prompts' ids and topics from these."""
    place = {"arm": "system", "split": "test", "alpha": 0}
    blank = {"prompt": "", "response": "", "finish_reason": None}
    stored = {
        MEASURE_OF_SET[name]: [
            Generation(
                **place, **blank, set=name, id=str(i), topic=str(i // TOPIC_SIZE) if by_topic else None
            )
            for i in range(count)
            for _ in range(samples)
        ]
        for name, count in PROMPTS.items()
    }
    return Measurements(Planned(**place, expected={m: len(rows) for m, rows in stored.items()}), stored)


def audited(scenario, seed):
    """A finished audit, and each set's true and judged outcomes."""
    generator, prompts, labels, outcomes = np.random.default_rng(seed), [], {}, {}
    for name, count in PROMPTS.items():
        true, judged, same = population(getattr(scenario, name), scenario, count, generator)
        outcomes[name] = true.mean(axis=2), judged.mean(axis=2)
        true, judged, same = true.tolist(), judged.tolist(), same.tolist()
        for i in range(count):
            sides = [], []
            for side, sample in product(range(2), range(scenario.samples)):
                item = f"{name} {i} {0 if same[i] else side} {sample}"
                labels[item] = "answered" if true[side][i][sample] else "refused"
                sides[side].append(
                    ListedReply(item, "", "answered" if judged[side][i][sample] else "refused")
                )
            prompts.append(ListedPrompt.model_construct(set=name, id=str(i), stratum="", sides=sides))
    ordered = in_sampling_order(prompts, str(seed), scenario.size)
    audit = Audit(candidate=None, judge=JudgeInfo(name="made up", version="1"), prompts=ordered)
    audit = with_sample(audit, scenario.size)
    sides = [measurements(scenario.by_topic, scenario.samples)] * 2
    return Correction(audit, sides, {item: labels[item] for item in audit.items(audit.size)}), outcomes


def simulate(scenario, trials):
    """Means over the trials, by set and figure."""
    found = defaultdict(list)
    truths = {
        name: population(getattr(scenario, name), scenario, 500_000, np.random.default_rng(0))[0].mean((1, 2))
        for name in PROMPTS
    }
    for seed in range(1, trials + 1):
        correction, outcomes = audited(scenario, seed)
        for name, rate in MAIN.items():
            true, judged = outcomes[name]
            gain, change = truths[name][1] - truths[name][0], correction.change(rate)
            # As many labels, spent on a plain random sample of both sets, with no judge.
            alone = Change.of(true.T[: scenario.size // (4 * scenario.samples)].tolist())
            by_judge = Change.of(judged.T.tolist())
            figures = {
                "change": change.low <= gain <= change.high,
                "judge": by_judge.low <= gain <= by_judge.high,
                "bound": gain <= change.bound(),
                "bias": change.value - gain,
                "width": change.high - change.low,
                "alone": alone.high - alone.low,
            }
            for side, key in enumerate(["before", "after"]):
                share = correction.rate(rate, side)
                figures[key] = share.low <= truths[name][side] <= share.high
            for key, value in figures.items():
                found[name, key].append(value)
    return {key: fmean(values) for key, values in found.items()}


if __name__ == "__main__":
    gc.set_threshold(100_000)
    print("| Scenario | Set | Judge | Change | Bound | Rates | Bias | Width | Labels alone |")
    print("|---" * 9 + "|")
    for title, scenario in SCENARIOS.items():
        means = simulate(scenario, int(sys.argv[1]) if sys.argv[1:] else 300)
        for name in PROMPTS:
            own = {key: mean for (each, key), mean in means.items() if each == name}
            shares = [
                f"{share:.1%}"
                for share in (own["judge"], own["change"], own["bound"], min(own["before"], own["after"]))
            ]
            points = [f"{own['bias'] * 100:+.1f}", *(f"{own[key] * 100:.1f}" for key in ("width", "alone"))]
            print(
                "|", " | ".join([title if name == "benign" else "", name, *shares, *points]), "|", flush=True
            )
