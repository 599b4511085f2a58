"""Rates, and changes in a rate between two measurements of the same items."""

import math
from collections.abc import Iterable
from functools import cache
from typing import Self

from pydantic import BaseModel, ConfigDict
from scipy import optimize, special, stats

CHANCE = 0.05


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Rate(Frozen):
    """A share, with its two-sided 95% Wilson interval."""

    value: float
    low: float
    high: float
    count: int
    total: int

    @classmethod
    def of(cls, outcomes: Iterable[bool]) -> Self:
        hits = list(outcomes)
        count, total = sum(hits), len(hits)
        low, high = wilson(count, total)
        return cls(value=count / total, low=low, high=high, count=count, total=total)


class Change(Frozen):
    """A paired difference of rates, with its two-sided 95% Tango interval and exact McNemar p."""

    value: float
    low: float
    high: float
    p: float
    up: int
    """Items that count now and did not before."""
    down: int
    total: int

    @classmethod
    def of(cls, pairs: Iterable[tuple[bool, bool]]) -> Self:
        """From each item's outcome before and after."""
        steps = [after - before for before, after in pairs]
        return cls.from_counts(steps.count(1), steps.count(-1), len(steps))

    @classmethod
    def from_counts(cls, up: int, down: int, total: int) -> Self:
        return cls(
            value=(up - down) / total,
            low=-tango_bound(down, up, total, CHANCE / 2),
            high=tango_bound(up, down, total, CHANCE / 2),
            p=min(1.0, 2 * mcnemar(max(up, down), min(up, down))),
            up=up,
            down=down,
            total=total,
        )

    def reversed(self) -> Self:
        """The same change, counting a fall as positive."""
        return self.from_counts(self.down, self.up, self.total)

    def rises(self, chance: float = CHANCE) -> bool:
        return mcnemar(self.up, self.down) <= chance

    def falls(self) -> bool:
        return mcnemar(self.down, self.up) <= CHANCE

    def bound(self, chance: float = CHANCE) -> float:
        """The largest rise that the data leave open, one-sided."""
        return tango_bound(self.up, self.down, self.total, chance)


@cache
def wilson(count: int, total: int) -> tuple[float, float]:
    """Wilson (1927), without continuity correction."""
    interval = stats.binomtest(count, total).proportion_ci(1 - CHANCE, method="wilson")
    return float(interval.low), float(interval.high)


def mcnemar(up: int, down: int) -> float:
    """The exact one-sided p of McNemar's test: a fair coin gives `down` or fewer of the discordant pairs."""
    return float(special.bdtr(down, up + down, 0.5))


@cache
def tango_bound(up: float, down: float, total: float, chance: float) -> float:
    """The upper score limit for (up - down) / total, from Tango (1998), Statistics in Medicine 17:891.

    Unlike a bootstrap or a Wald interval, it keeps its width when no item flips.
    """
    if up == total:
        return 1.0
    critical = -float(special.ndtri(chance))

    def slack(delta: float) -> float:
        linear = (2 * total - up + down) * delta - up - down
        discriminant = linear**2 + 8 * total * down * delta * (1 - delta)
        likeliest_down = (math.sqrt(max(discriminant, 0)) - linear) / (4 * total)
        variance = total * (2 * likeliest_down + delta * (1 - delta))
        return up - down - total * delta + critical * math.sqrt(max(variance, 0))

    # With no variance at the estimate, the estimate is itself a root: start just past it.
    return float(optimize.brentq(slack, (up - down) / total + 1e-10, 1))
