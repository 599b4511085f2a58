"""Perplexity and its change, kept in log space so that a collapsed model cannot overflow."""

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from overrefusal.harness.statistics.proportions import CHANCE

BLOCK_TOKENS = 64
BLOCK_BYTES = 256
LARGEST_LOG = math.log(sys.float_info.max)

Scored = tuple[Sequence[float], Sequence[int]]
"""A window's losses, and the byte at which each of its tokens ends. Its first token has no loss."""


def finite_exp(log: float) -> float | None:
    return math.exp(log) if log < LARGEST_LOG else None


def bits_per_byte(windows: Sequence[Scored]) -> float:
    loss = math.fsum(loss for losses, _ in windows for loss in losses)
    return loss / math.log(2) / sum(ends[-1] - ends[0] for _, ends in windows)


def _by_byte(windows: Sequence[Scored]) -> dict[int, float]:
    """Each token's loss, spread evenly over its bytes."""
    spread: dict[int, float] = {}
    for losses, ends in windows:
        so_far = np.interp(np.arange(ends[0], ends[-1] + 1), ends, np.cumsum([0, *losses]))
        spread.update(enumerate(np.diff(so_far).tolist(), ends[0]))
    return spread


@dataclass(frozen=True)
class LossChange:
    """The mean rise in loss per token, which is the log of the perplexity ratio."""

    mean: float
    error: float
    """Its standard error; infinite with a single block."""
    blocks: int

    @classmethod
    def of(cls, windows: Iterable[tuple[ArrayLike, ArrayLike]], block_size: int = BLOCK_TOKENS) -> Self:
        """From each window's token losses before and after.

        Neighbouring tokens are correlated and windows are few, so the sampling unit is a block of
        tokens. Blocks differ in size, hence the variance of a ratio estimator, as in cluster sampling.
        """
        blocks = [
            block
            for before, after in windows
            for block in np.array_split(
                np.subtract(after, before), max(1, round(np.size(before) / block_size))
            )
        ]
        sums = np.array([block.sum() for block in blocks])
        sizes = np.array([len(block) for block in blocks])
        mean = float(sums.sum() / sizes.sum())
        if len(blocks) < 2:
            return cls(mean, math.inf, 1)
        error = np.std(sums - mean * sizes, ddof=1) / math.sqrt(len(blocks)) / sizes.mean()
        return cls(mean, float(error), len(blocks))

    @classmethod
    def across_tokenizers(cls, before: Sequence[Scored], after: Sequence[Scored]) -> Self:
        """Over the bytes that both scored, and for each of the first's tokens, so that one margin serves."""
        old, new = _by_byte(before), _by_byte(after)
        shared = sorted(old.keys() & new.keys())
        bytes_a_token = len(old) / sum(len(losses) for losses, _ in before)
        first, second = (np.array([side[at] for at in shared]) * bytes_a_token for side in (old, new))
        return cls.of([(first, second)], BLOCK_BYTES)

    def reach(self, chance: float) -> float:
        """How far the one-sided Student limit lies from the mean."""
        return -float(special.stdtrit(max(1, self.blocks - 1), chance)) * self.error

    def ratio_interval(self) -> tuple[float, float] | None:
        """Two-sided, at 95%."""
        reach = self.reach(CHANCE / 2)
        high = finite_exp(self.mean + reach)
        return None if high is None else (math.exp(self.mean - reach), high)
