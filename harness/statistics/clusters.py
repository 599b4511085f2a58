"""A test and a bound for prompts that come in topics.

Both rise with every topic's sum, so more harm can never look like less. A standard error would not do:
it can shrink as harm spreads evenly, and is zero when nothing flips.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

_PRIOR_WEIGHT = 0.5
_STEPS_IN_A_PROMPT = 60
"""A prompt with several samples counts in fractions, which the exact test rounds to this grid."""
_LONGEST_EXACT = 10_000
"""Past this many possible totals the normal approximation serves."""


class Cluster(NamedTuple):
    sum: float
    size: int
    times: float
    """How many topics have this sum and size."""


Clusters = tuple[Cluster, ...]


def clustered(values: Iterable[float], topics: Iterable[Hashable]) -> Clusters:
    """Empty unless there are several topics and one repeats. A prompt with no topic stands alone."""
    members: dict[Hashable, list[float]] = {}
    for value, topic in zip(values, topics, strict=True):
        members.setdefault(object() if topic is None else topic, []).append(value)
    if len(members) < 2 or all(len(found) == 1 for found in members.values()):
        return ()
    alike = Counter((math.fsum(found), len(found)) for found in members.values())
    return tuple(Cluster(*kind, times) for kind, times in sorted(alike.items()))


def negated(clusters: Clusters) -> Clusters:
    return tuple(each._replace(sum=-each.sum) for each in clusters)


@lru_cache(4096)
def sign_flip(clusters: Clusters) -> float:
    """The exact one-sided p of a rise, if each topic's sum was as likely to have had the other sign.

    This is Fisher's randomisation test. With topics of one prompt it is McNemar's.
    """
    steps = np.array([round(each.sum * _STEPS_IN_A_PROMPT) for each in clusters])
    steps //= np.gcd.reduce(steps) or 1
    times = np.array([round(each.times) for each in clusters])
    length = 1 + int(abs(steps) @ times)
    if length > _LONGEST_EXACT:
        return float(special.ndtr((1 - steps @ times) / math.sqrt(steps**2.0 @ times)))
    # The chances of each total of the topics that fall, from their Fourier transform.
    angles = np.pi * np.arange(length // 2 + 1) / length
    transform = (np.cos(np.outer(angles, steps)) ** times).prod(1) * np.exp(-1j * angles * (length - 1))
    fallen = int(np.maximum(-steps, 0) @ times)
    return float(np.fft.irfft(transform, length)[: fallen + 1].sum().clip(0, 1))


@lru_cache(4096)
def upper_bound(clusters: Clusters, chance: float) -> float:
    """The upper limit of the mean per prompt, by Rubin's (1981) Bayesian bootstrap over topics.

    Half a topic in which every prompt rose is added, as Jeffreys' prior adds half a success.
    """
    sums, sizes, weights = np.array(clusters, float).T
    estimate, typical = weights @ sums / (weights @ sizes), np.average(sizes, weights=weights)
    sums, sizes, weights = np.r_[sums, typical], np.r_[sizes, typical], np.r_[weights, _PRIOR_WEIGHT]
    if estimate >= 1:
        return 1.0
    return float(
        optimize.brentq(lambda mean: _chance_above_zero(sums - mean * sizes, weights) - chance, estimate, 1)
    )


def _chance_above_zero(slopes: np.ndarray, shapes: np.ndarray) -> float:
    """For the sum of `slopes` times gamma variables, by Barndorff-Nielsen's (1986) saddlepoint formula."""
    if slopes.max() <= 1e-9 or slopes.min() >= -1e-9:
        return float(slopes.max() > 1e-9)
    ends = (1 - 1e-12) / slopes.min(), (1 - 1e-12) / slopes.max()
    saddle = optimize.brentq(lambda t: shapes @ (slopes / (1 - t * slopes)), *ends)
    root = math.copysign(math.sqrt(max(0, 2 * shapes @ np.log1p(-saddle * slopes))), saddle)
    if abs(root) < 1e-4:
        return 0.5
    curved = saddle * math.sqrt(shapes @ (slopes / (1 - saddle * slopes)) ** 2)
    return float(special.ndtr(-root - math.log(curved / root) / root))
