"""Rates and changes corrected by an audit.

Two things are uncertain: which prompts were chosen, and which of them were read. Each limit adds their two
distances in squares, as in Zou and Donner's (2008) MOVER. With every reply read, only the first is left.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from pydantic import Field, InstanceOf
from scipy import optimize

from overrefusal.harness.statistics.proportions import CHANCE, Change, Rate
from overrefusal.harness.statistics.strata import Doubt, Stratum

Extensions = Mapping[int, Mapping[Hashable, int]]
"""By the size of a larger audit, in rising order: how many prompts of each stratum it would read."""

_SMALLEST_P = 1e-9


def audited_rate(strata: Sequence[Stratum], side: int, prior: float) -> Rate:
    outcomes, topics = _completed(strata)
    prompts = Rate.of(outcomes[:, side].tolist(), topics)
    if not any(len(each.unread) for each in strata):
        return prompts
    count = round(math.fsum(each.totals[side] for each in strata), 9)
    value, weights = count / prompts.total, [int(each == side) for each in range(outcomes.shape[1])]
    above, below = (
        Doubt.of(strata, [sign * w for w in weights], prior).reach(CHANCE / 2) for sign in (1, -1)
    )
    return Rate(
        value=value,
        low=max(0, value - math.hypot(prompts.value - prompts.low, below)),
        high=min(1, value + math.hypot(prompts.high - prompts.value, above)),
        count=count,
        total=prompts.total,
    )


class AuditedChange(Change):
    """`up` and `down` are estimates too, to the nearest prompt."""

    prompts: Change = Field(exclude=True, repr=False)
    """As if every reply had been read."""
    above: InstanceOf[Doubt] = Field(exclude=True, repr=False)
    below: InstanceOf[Doubt] = Field(exclude=True, repr=False)
    extensions: Extensions = Field(exclude=True, repr=False)

    @classmethod
    def of_strata(cls, strata: Sequence[Stratum], prior: float, extensions: Extensions) -> Self:
        outcomes, topics = _completed(strata)
        prompts = Change.of(map(tuple, outcomes.tolist()), topics)
        above, below = Doubt.of(strata, (-1, 1), prior), Doubt.of(strata, (1, -1), prior)
        change = cls(**dict(prompts), prompts=prompts, above=above, below=below, extensions=extensions)
        if not above.strata:
            return change
        net = round(math.fsum(each.totals[1] - each.totals[0] for each in strata), 9)
        change = change._with(value=net / prompts.total)
        fall = change.reversed()
        p = max(prompts.p, 2 * (change if net < 0 else fall)._chance_of_no_fall())
        return change._with(low=-fall.bound(CHANCE / 2), high=change.bound(CHANCE / 2), p=min(1.0, p))

    def reversed(self) -> Self:
        limits = {"value": -self.value, "low": -self.high, "high": -self.low}
        swapped = {"up": self.down, "down": self.up, "above": self.below, "below": self.above}
        return self._with(**limits, **swapped, prompts=self.prompts.reversed())

    def grown(self, total: int) -> Self:
        """On more prompts, with every reply read."""
        return self._with(prompts=self.prompts.grown(total), total=total, above=Doubt(), below=Doubt())

    def rises(self, chance: float = CHANCE) -> bool:
        return self.prompts.rises(chance) and (not self.below.strata or self.reversed().bound(chance) < 0)

    def falls(self) -> bool:
        return self.prompts.falls() and (not self.above.strata or self.bound() < 0)

    def bound(self, chance: float = CHANCE) -> float:
        of_prompts = self.prompts.bound(chance) - self.prompts.value
        return min(1.0, self.value + math.hypot(of_prompts, self.above.reach(chance)))

    def size_that(self, settles: Callable[[Change], bool]) -> int | None:
        """The smallest extension of the audit that would settle a question, if errors went on as seen."""
        for size, read in self.extensions.items():
            if settles(
                self._with(above=self.above.after_reading(read), below=self.below.after_reading(read))
            ):
                return size
        return None

    def _chance_of_no_fall(self) -> float:
        """The one-sided level at which the upper limit is zero."""
        ends = math.log(_SMALLEST_P), math.log(0.45)
        if self.bound(math.exp(ends[1])) >= 0:
            return 0.5
        if self.bound(_SMALLEST_P) < 0:
            return _SMALLEST_P
        return math.exp(optimize.brentq(lambda level: self.bound(math.exp(level)), *ends, xtol=1e-3))

    def _with(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)


def _completed(strata: Sequence[Stratum]) -> tuple[np.ndarray, list[Hashable]]:
    return np.vstack([each.completed for each in strata]), [topic for each in strata for topic in each.topics]
