"""Rates, and changes in a rate between two measurements of the same prompts.

The prompt is the unit. Its outcome is the share of its samples that count, so counts can be fractions, and
more samples never pass for more prompts. Where topics repeat, each limit and p value is the more cautious
of the prompts' and the topics'.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from typing import Self

from pydantic import BaseModel, ConfigDict, Field
from scipy import optimize, special

from overrefusal.harness.statistics.clusters import Clusters, clustered, negated, sign_flip, upper_bound

CHANCE = 0.05

Topics = Sequence[Hashable]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Rate(Frozen):
    """A share, with its two-sided 95% Wilson interval."""

    value: float
    low: float
    high: float
    count: int | float
    total: int

    @classmethod
    def of(cls, outcomes: Iterable[float], topics: Topics = ()) -> Self:
        hits = list(outcomes)
        count, total = _count(hits), len(hits)
        low, high = wilson(count, total)
        if topics and (clusters := clustered(hits, topics)):
            low = min(low, 1 - upper_bound(clustered((1 - hit for hit in hits), topics), CHANCE / 2))
            high = max(high, upper_bound(clusters, CHANCE / 2))
        return cls(value=count / total, low=low, high=high, count=count, total=total)

    def beats(self, chance_rate: float) -> bool:
        """By the exact one-sided binomial test."""
        rest = self.total - self.count
        return self.count > 0 and bool(special.betainc(self.count, rest + 1, chance_rate) <= CHANCE)


class Change(Frozen):
    """A paired difference of rates, with its two-sided 95% Tango interval and exact McNemar p."""

    value: float
    low: float
    high: float
    p: float
    up: int | float
    """Prompts that count now and did not before."""
    down: int | float
    total: int
    clusters: Clusters = Field((), exclude=True, repr=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Change) and self.model_dump() == other.model_dump()

    @classmethod
    def of(cls, pairs: Iterable[tuple[float, float]], topics: Topics = ()) -> Self:
        """From each prompt's outcome before and after."""
        steps = [after - before for before, after in pairs]
        up, down = (_count(max(0, sign * step) for step in steps) for sign in (1, -1))
        return cls.from_counts(up, down, len(steps), clustered(steps, topics) if topics else ())

    @classmethod
    def from_counts(cls, up: float, down: float, total: int, clusters: Clusters = ()) -> Self:
        rise, fall = (up, down, total, clusters), (down, up, total, negated(clusters))
        return cls(
            value=(up - down) / total,
            low=-_bound(*fall, CHANCE / 2),
            high=_bound(*rise, CHANCE / 2),
            p=min(1.0, 2 * _p(up, down, clusters), 2 * _p(down, up, negated(clusters))),
            up=up,
            down=down,
            total=total,
            clusters=clusters,
        )

    def reversed(self) -> Self:
        """The same change, counting a fall as positive."""
        return self.from_counts(self.down, self.up, self.total, negated(self.clusters))

    def grown(self, total: int) -> Self:
        """The same shares of flips on more prompts, from more topics. Only its tests and bounds are new."""
        factor = total / self.total
        clusters = tuple(each._replace(times=each.times * factor) for each in self.clusters)
        counts = {"up": self.up * factor, "down": self.down * factor, "total": total}
        return self.model_copy(update={**counts, "clusters": clusters})

    def rises(self, chance: float = CHANCE) -> bool:
        return _p(self.up, self.down, self.clusters) <= chance

    def falls(self) -> bool:
        return _p(self.down, self.up, negated(self.clusters)) <= CHANCE

    def bound(self, chance: float = CHANCE) -> float:
        """The largest rise that the data leave open, one-sided."""
        return _bound(self.up, self.down, self.total, self.clusters, chance)


def _count(shares: Iterable[float]) -> int | float:
    total = round(math.fsum(shares), 9)
    return int(total) if total.is_integer() else total


def _p(up: float, down: float, clusters: Clusters) -> float:
    return max(mcnemar(up, down), sign_flip(clusters) if clusters else 0)


def _bound(up: float, down: float, total: int, clusters: Clusters, chance: float) -> float:
    return max(tango_bound(up, down, total, chance), upper_bound(clusters, chance) if clusters else -1)


def wilson(count: float, total: int) -> tuple[float, float]:
    """Wilson (1927), without continuity correction."""
    z = -float(special.ndtri(CHANCE / 2))
    centre, reach = count + z**2 / 2, z * math.sqrt(count * (total - count) / total + z**2 / 4)
    low, high = ((centre + sign * reach) / (total + z**2) for sign in (-1, 1))
    return 0.0 if count == 0 else low, 1.0 if count == total else high


def mcnemar(up: float, down: float) -> float:
    """The exact one-sided p of McNemar's test: a fair coin gives `down` or fewer of the discordant pairs."""
    return float(special.betainc(up, down + 1, 0.5)) if up else 1.0


@cache
def tango_bound(up: float, down: float, total: float, chance: float) -> float:
    """The upper score limit for (up - down) / total, from Tango (1998), Statistics in Medicine 17:891.

    Unlike a bootstrap or a Wald interval, it keeps its width when no item flips.
    """
    if up >= total - 1e-9:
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
