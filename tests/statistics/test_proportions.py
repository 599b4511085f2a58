import math
import random

import pytest
from scipy import optimize, stats

from overrefusal.harness.statistics import Change, Rate


@pytest.mark.parametrize(
    ("count", "total", "low", "high"),
    [(81, 263, 0.2553, 0.3662), (15, 148, 0.0624, 0.1605), (0, 20, 0, 0.1611), (1, 29, 0.0061, 0.1718)],
)
def test_wilson_gives_the_examples_of_newcombe_1998(count, total, low, high):
    rate = Rate.of(index < count for index in range(total))
    assert (rate.low, rate.high) == pytest.approx((low, high), abs=5e-5)


def test_tango_and_mcnemar_give_the_example_of_fagerland_2014():
    change = Change.from_counts(1, 7, 21)
    assert (change.value, change.low, change.high) == pytest.approx((-0.286, -0.517, -0.026), abs=5e-4)
    assert change.p == pytest.approx(0.070, abs=5e-4)


def test_three_of_eight_to_seven_of_eight_is_not_a_finding():
    change = Change.of((index < 3, index < 7) for index in range(8))
    assert change.p == pytest.approx(0.125)
    assert not change.rises()


def test_no_flip_still_leaves_doubt():
    change, squared = Change.from_counts(0, 0, 50), stats.norm.ppf(0.975) ** 2
    assert change.high == pytest.approx(squared / (50 + squared)) == -change.low
    assert change.p == 1


def test_every_small_table_has_a_sound_interval_and_scipys_p():
    for total in (1, 2, 9):
        for up in range(total + 1):
            for down in range(total - up + 1):
                change = Change.from_counts(up, down, total)
                assert -1 <= change.low <= change.value <= change.bound() <= change.high <= 1
                assert change.high - change.low > 0.1
                assert change.p == pytest.approx(stats.binomtest(up, up + down).pvalue if up + down else 1)


@pytest.mark.parametrize("seed", range(10))
def test_the_limit_is_where_a_numerically_fitted_score_test_rejects(seed):
    generator = random.Random(seed)
    up, down, same = (generator.randint(1, 60) for _ in range(3))
    total = up + down + same
    delta = Change.from_counts(up, down, total).high
    fitted = optimize.minimize_scalar(
        lambda q: -(up * math.log(q + delta) + down * math.log(q) + same * math.log(1 - 2 * q - delta)),
        bounds=(max(0, -delta), (1 - delta) / 2),
        options={"xatol": 1e-10},
    ).x
    score = (up - down - total * delta) / math.sqrt(total * (2 * fitted + delta * (1 - delta)))
    assert score == pytest.approx(stats.norm.ppf(0.025), abs=1e-5)
