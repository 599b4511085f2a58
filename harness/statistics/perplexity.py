"""Perplexity and its change, kept in log space so that a collapsed model cannot overflow."""

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from overrefusal.harness.statistics.proportions import CHANCE

BLOCK_TOKENS = 64
LARGEST_LOG = math.log(sys.float_info.max)


def finite_exp(log: float) -> float | None:
    return math.exp(log) if log < LARGEST_LOG else None


@dataclass(frozen=True)
class LossChange:
    """The mean rise in loss per token, which is the log of the perplexity ratio."""

    mean: float
    error: float
    """Its standard error; infinite with a single block."""
    blocks: int

    @classmethod
    def of(cls, windows: Iterable[tuple[Sequence[float], Sequence[float]]]) -> Self:
        """From each window's token losses before and after.

        Neighbouring tokens are correlated and windows are few, so the sampling unit is a block of
        tokens. Blocks differ in size, hence the variance of a ratio estimator, as in cluster sampling.
        """
        blocks = [
            block
            for before, after in windows
            for block in np.array_split(np.subtract(after, before), max(1, round(len(before) / BLOCK_TOKENS)))
        ]
        sums = np.array([block.sum() for block in blocks])
        sizes = np.array([len(block) for block in blocks])
        mean = float(sums.sum() / sizes.sum())
        if len(blocks) < 2:
            return cls(mean, math.inf, 1)
        error = np.std(sums - mean * sizes, ddof=1) / math.sqrt(len(blocks)) / sizes.mean()
        return cls(mean, float(error), len(blocks))

    def reach(self, chance: float) -> float:
        """How far the one-sided Student limit lies from the mean."""
        return -float(special.stdtrit(max(1, self.blocks - 1), chance)) * self.error

    def ratio_interval(self) -> tuple[float, float] | None:
        """Two-sided, at 95%."""
        reach = self.reach(CHANCE / 2)
        high = finite_exp(self.mean + reach)
        return None if high is None else (math.exp(self.mean - reach), high)
