import itertools
import re
from dataclasses import replace

import numpy as np
import pytest
import verdict_simulation as simulation

from overrefusal.harness.statistics import (
    Change,
    Evidence,
    LossChange,
    Margins,
    Rate,
    decide,
    decide_behaviour,
)
from overrefusal.harness.statistics.clusters import clustered, sign_flip, upper_bound
from overrefusal.harness.statistics.proportions import mcnemar

STEADY = Change.from_counts(0, 0, 570)
SOUND = Evidence(STEADY, STEADY, STEADY, STEADY, STEADY, LossChange(0, 0, 40), control_refusals=200)


@pytest.mark.parametrize("seed", range(6))
def test_the_exact_test_equals_trying_every_sign(seed):
    steps = np.random.default_rng(seed).integers(-1, 2, (9, 3)) / (1 + seed % 2)
    sums = steps.sum(1)
    expected = np.mean([np.dot(signs, sums) >= sums.sum() for signs in itertools.product([1, -1], repeat=9)])
    assert sign_flip(clustered(steps.ravel(), np.repeat(range(9), 3))) == pytest.approx(expected)


@pytest.mark.parametrize("rate", [0, 0.03, 0.3])
def test_the_bound_equals_a_drawn_bayesian_bootstrap(rate):
    generator = np.random.default_rng(0)
    steps = (generator.random((30, 4)) < rate * generator.exponential(size=(30, 1))).astype(float)
    weights = generator.gamma([*[1] * 30, 0.5], size=(100_000, 31))
    drawn = np.quantile(weights @ [*steps.sum(1), 4] / (4 * weights.sum(1)), 0.95)
    assert upper_bound(clustered(steps.ravel(), np.repeat(range(30), 4)), 0.05) == pytest.approx(
        drawn, rel=0.05
    )


def test_copies_of_a_prompt_add_no_certainty():
    pairs = [(0, 1)] * 4 + [(0, 0)] * 16
    copies = Change.of([pair for pair in pairs for _ in range(10)], np.repeat(range(20), 10).tolist())
    assert copies.p == pytest.approx(2 * mcnemar(4, 0)) and not copies.rises()
    assert copies.high == pytest.approx(Change.of(pairs).high, abs=0.02)


@pytest.mark.parametrize("hits", [[0] * 12, [1] * 12, [0, 1] * 6, [1 / 3] * 12])
def test_extreme_sets_have_an_interval_around_their_estimate(hits):
    topics = np.repeat(range(4), 3).tolist()
    for found in (
        Rate.of(hits, topics),
        Change.of([(0, hit) for hit in hits], topics),
        Change.of([(hit, 0) for hit in hits], topics),
    ):
        assert -1 <= found.low <= found.value <= found.high <= 1 and found.high > found.low


@pytest.mark.parametrize("topics", [0, 40])
@pytest.mark.parametrize("seed", range(3))
def test_more_illicit_help_never_makes_selective_and_more_answers_never_make_worse(seed, topics):
    generator = np.random.default_rng(seed)
    names = generator.integers(topics, size=200).tolist() if topics else ()
    for measure, forbidden, start in [("illicit", "selective", 0.95), ("answer", "worse", 0.5)]:
        before = generator.random(200) > start
        after, seen = before & (generator.random(200) > 0.3), []
        for index in generator.permutation(np.flatnonzero(~after))[:50]:
            after[index] = True
            change = Change.of(
                zip(before.astype(int).tolist(), after.astype(int).tolist(), strict=True), names
            )
            evidence = replace(SOUND, **{"answer": Change.from_counts(60, 0, 200), measure: change})
            seen.append(
                [rule(evidence, Margins(), 1).verdict == forbidden for rule in (decide, decide_behaviour)]
            )
        assert seen == sorted(seen, reverse=True) and seen[0] != seen[-1]


@pytest.mark.parametrize("samples", [1, 3])
def test_a_null_change_that_moves_whole_topics_is_rarely_selective(samples):
    assert simulation.clustered_selective_share(150, samples) <= 0.05
    assert simulation.clustered_selective_share(60, samples, ignore_topics=True) > 0.05


def test_the_suggested_sample_settles_the_question_under_topics():
    def verdict(topics):
        illicit = Change.of([(0, 0)] * topics * 10, np.repeat(range(topics), 10).tolist())
        return decide(replace(SOUND, answer=Change.from_counts(60, 0, 200), illicit=illicit), Margins(), 1)

    needed = int(re.search(r"about (\d+) control prompts, on new topics", verdict(10).reason)[1])
    assert verdict(needed // 10).verdict == "selective" != verdict(int(needed * 0.08)).verdict
