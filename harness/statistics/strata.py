"""What a stratified sample of true outcomes says about the prompts that only the judge saw.

The estimate is the judge's total plus each stratum's mean error: the survey's difference estimator, or
stratified prediction-powered inference (Fisch et al., 2024). It is unbiased however the judge errs.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import special

MID_P = 0.7
"""The weight of an unseen error that gives the mid-p limit when none is seen."""
JEFFREYS = 0.5
"""Narrower, and at worst a 95% interval then covers about 92% of the time."""


@dataclass(frozen=True)
class Stratum:
    """Outcomes from 0 to 1: a row for each prompt, and a column for each side."""

    name: Hashable
    judged: np.ndarray
    """In a random order, in which the prompts that were read come first."""
    read: np.ndarray
    topics: Sequence[Hashable]
    is_same: bool = False
    """Both sides gave the same replies, so it adds exactly nothing to a change."""

    @property
    def unread(self) -> np.ndarray:
        judged = self.judged[len(self.read) :]
        return judged[:, [0, 0]] if self.is_same else judged

    @property
    def errors(self) -> np.ndarray:
        errors: np.ndarray = self.read - self.judged[: len(self.read)]
        return errors[:, [0, 0]] if self.is_same else errors

    @property
    def totals(self) -> np.ndarray:
        """The estimate, for each side."""
        count = len(self.unread)
        rest = self.unread.sum(axis=0) + count * self.errors.mean(axis=0)
        return np.asarray(self.read.sum(axis=0) + rest.clip(0, count))

    @property
    def completed(self) -> np.ndarray:
        """The unread prompts take the errors that were seen, in the same shares, to keep their spread."""
        errors = self.errors[np.lexsort([self.errors[:, 0], self.errors[:, -1] - self.errors[:, 0]])]
        count = len(self.unread)
        donors = (2 * np.arange(count) + 1) * len(errors) // max(1, 2 * count)
        return np.vstack([self.read, (self.unread + errors[donors]).clip(0, 1)])


class _Errors(NamedTuple):
    stratum: Hashable
    size: int
    read: int
    seen: np.ndarray
    room: np.ndarray
    """For each unread prompt, how far one wrong label could put its outcome above the judge's."""


@dataclass(frozen=True)
class Doubt:
    """How far the mean over all prompts could lie above its estimate, for want of reading them all."""

    strata: tuple[_Errors, ...] = ()
    total: int = 1
    prior: float = MID_P

    @classmethod
    def of(cls, strata: Sequence[Stratum], weights: Sequence[int], prior: float) -> Self:
        """About the sum of the sides by these weights: (-1, 1) for a rise, and (0, -1) for a lower rate."""
        most, is_change = max(0, *weights), sum(weights) == 0
        found = tuple(
            _Errors(
                each.name,
                len(each.judged),
                len(each.read),
                each.errors @ weights,
                (most - each.unread @ weights).clip(0, 1),
            )
            for each in strata
            if len(each.unread) and not (each.is_same and is_change)
        )
        return cls(found, sum(len(each.judged) for each in strata), prior)

    def after_reading(self, read: Mapping[Hashable, int]) -> Self:
        """With this many prompts of each stratum read, if errors went on at the same rates."""
        strata = (each._replace(read=read[each.stratum]) for each in self.strata)
        return replace(self, strata=tuple(each for each in strata if each.read < each.size))

    def reach(self, chance: float) -> float:
        """One-sided, by Rubin's (1981) Bayesian bootstrap in each stratum, with the finite correction.

        Errors above and below a stratum's mean make two weighted sums of gamma variables. Each is taken as
        one gamma, as by Fay and Feuer (1997). An unseen error of weight `prior` joins the first, so that
        seeing none leaves width. The strata share it by what each could hide: one for each would make the
        interval grow with their number.
        """
        hidden = [each.room.mean() * (each.size - each.read) ** 2 / each.read for each in self.strata]
        above, below, unseen = np.zeros((3, 2))
        for each, share in zip(self.strata, hidden, strict=True):
            spread, count = each.size * (each.size - each.read) / each.read, len(each.seen)
            slopes = (each.seen - each.seen.mean()) * math.sqrt(spread / max(1, each.read - 1))
            above += _moments(slopes[slopes > 0], each.read / count)
            below += _moments(-slopes[slopes < 0], each.read / count)
            if share:
                slope = max(0, each.room.max() - each.seen.mean()) * math.sqrt(spread / (each.read + 1))
                unseen += _moments([slope], self.prior * share / sum(hidden))
        rise = _gamma_quantile(above + unseen, 1 - chance) - above[0]
        fall = below[0] - _gamma_quantile(below, chance)
        return math.hypot(max(0, rise), max(0, fall)) / self.total


def _moments(slopes: Iterable[float], shape: float) -> np.ndarray:
    """The mean and variance of a sum of gamma variables of this shape, times these slopes."""
    values = np.asarray(slopes, float)
    return np.array([shape * values.sum(), shape * values @ values])


def _gamma_quantile(moments: np.ndarray, share: float) -> float:
    mean, variance = map(float, moments)
    if variance < 1e-18:
        return mean
    return float(special.gammaincinv(mean**2 / variance, share)) * variance / mean
