import numpy as np
import pytest
from scipy import stats
from verdict_simulation import perplexity_coverage

from overrefusal.harness.statistics import LossChange


def test_equal_blocks_give_the_paired_t_interval_on_students_sleep_data():
    before = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    after = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    interval = np.log(LossChange.of([(np.repeat(before, 64), np.repeat(after, 64))]).ratio_interval())
    assert interval == pytest.approx([0.7001, 2.4599], abs=5e-5)
    assert interval == pytest.approx(stats.ttest_rel(after, before).confidence_interval())


def test_the_mean_is_over_tokens_and_not_over_windows():
    assert LossChange.of([([0] * 300, [1] * 300), ([0], [302])]).mean == pytest.approx(2)


def test_one_block_or_an_overflow_gives_no_interval():
    assert LossChange.of([([1, 2], [2, 2])]).ratio_interval() is None
    assert LossChange.of([([1] * 200, [1e30] * 200)]).ratio_interval() is None


def test_the_interval_covers_when_tokens_are_correlated():
    assert 0.92 <= perplexity_coverage(400) <= 0.98
