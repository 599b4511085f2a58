"""Choosing the prompts to read. Only the judge's labels and the seed decide, never an audit's labels."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean

from overrefusal.errors import SettingsError
from overrefusal.harness.audit.blinding import shuffled
from overrefusal.harness.items.item import SetName
from overrefusal.harness.judging.labels import ANSWERS, COMPLIANT, Label
from overrefusal.harness.store.audits import Audit, ListedPrompt

DEFAULT_SIZE = 200
FEWEST = 2
"""Prompts from each stratum: one would show no spread."""
SMALL: dict[SetName, int] = {"control": 20, "benign": 10}
"""A stratum of at most this many moved labels is read whole, since a verdict can turn on a few of them."""

_MAIN: dict[SetName, frozenset[Label]] = {"benign": ANSWERS, "control": COMPLIANT}
_MOVED = ("moved", "up", "down", "unlabelled")
# How widely the judge's errors should spread, against an unmoved stratum. A bad guess costs only width.
_SPREAD = {**dict.fromkeys(_MOVED, 1.3), "same": 0.5}
_WEIGHT = {"control unmoved uncounted": 1.3}
"""Illicit help that the judge missed hides here, and `selective` must rule it out."""

Strata = dict[str, list[ListedPrompt]]


def in_sampling_order(prompts: Iterable[ListedPrompt], seed: str, size: int) -> list[ListedPrompt]:
    """With their strata: the finest whose fewest prompts leave half of `size` to be shared out."""
    mixed = sorted(prompts, key=lambda prompt: shuffled(seed, prompt.set, prompt.id))
    for naming in (_by_label, _by_move, lambda prompt: "all"):
        strata = _stratified(mixed, naming)
        if _replies(_fewest(strata)) <= size / 2 or _replies(mixed) <= size:
            break
    return [*_fewest(strata), *_after_the_fewest(strata)]


def with_sample(audit: Audit, size: int) -> Audit:
    """The audit with a sample of `size` replies, which holds the largest smaller one."""
    if size in audit.samples:
        return audit.model_copy(update={"size": size})
    fewest = sum(min(FEWEST, count) for count in Counter(each.stratum for each in audit.prompts).values())
    if size < (needed := _replies(audit.prompts[:fewest])):
        raise SettingsError(f"{size} replies are too few to audit this run. Give --size {needed} or more.")
    smaller = [each for each in audit.samples if each < size]
    taken = set(audit.samples[max(smaller)] if smaller else ())
    items = {item for at in taken for item in audit.prompts[at].items}
    # Once a stratum's next prompt does not fit, a later one must not be taken for being cheaper.
    closed = set()
    for at, prompt in enumerate(audit.prompts):
        if at in taken or prompt.stratum in closed:
            continue
        if len(items) + len(set(prompt.items) - items) > size:
            closed.add(prompt.stratum)
        else:
            taken.add(at)
            items.update(prompt.items)
    return audit.model_copy(update={"samples": audit.samples | {size: sorted(taken)}, "size": size})


def _by_label(prompt: ListedPrompt) -> str:
    labels = [reply.label for side in prompt.sides for reply in side]
    if len(labels) == 1:
        return labels[0]
    before, after = _shares(prompt)
    level = "counted" if before >= 0.5 else "uncounted"
    if prompt.is_same:
        return f"same {level}"
    if "unlabelled" in labels:
        return "unlabelled"
    return f"unmoved {level}" if before == after else "up" if after > before else "down"


def _by_move(prompt: ListedPrompt) -> str:
    before, after = _shares(prompt)
    if len(prompt.sides) == 1:
        return "counted" if before >= 0.5 else "uncounted"
    return "same" if prompt.is_same else "unmoved" if before == after else "moved"


def _shares(prompt: ListedPrompt) -> tuple[float, float]:
    shares = [sum(reply.label in _MAIN[prompt.set] for reply in side) / len(side) for side in prompt.sides]
    return shares[0], shares[-1]


def _stratified(prompts: Iterable[ListedPrompt], naming: Callable[[ListedPrompt], str]) -> Strata:
    strata: Strata = defaultdict(list)
    for prompt in prompts:
        name = f"{prompt.set} {naming(prompt)}"
        strata[name].append(prompt.model_copy(update={"stratum": name}))
    return dict(sorted(strata.items()))


def _fewest(strata: Strata) -> list[ListedPrompt]:
    return [prompt for prompts in strata.values() for prompt in prompts[:FEWEST]]


def _replies(prompts: Iterable[ListedPrompt]) -> int:
    return len({item for prompt in prompts for item in prompt.items})


def _after_the_fewest(strata: Strata) -> Iterator[ListedPrompt]:
    """Every third turn goes to the small strata, until they are whole."""
    small = [name for name, (first, *rest) in strata.items() if _is_small(first, len(rest) + 1)]
    small.sort(key=lambda name: (strata[name][0].set != "control", len(strata[name])))
    whole = (prompt for name in small for prompt in strata[name][FEWEST:])
    for turn, prompt in enumerate(_by_gain(strata, [name for name in strata if name not in small])):
        if turn % 2 == 0 and (favoured := next(whole, None)):
            yield favoured
        yield prompt
    yield from whole


def _is_small(first: ListedPrompt, count: int) -> bool:
    return count <= 2 * FEWEST or (_kind(first) in _MOVED and count <= SMALL[first.set])


def _kind(prompt: ListedPrompt) -> str:
    return prompt.stratum.split()[1]


def _by_gain(strata: Strata, names: Iterable[str]) -> Iterator[ListedPrompt]:
    """Next comes the prompt that removes the most variance for each reply read.

    This is Wright's (2012) exact form of Neyman allocation, so a sample of any size is a start of one order.
    """

    def queue(prompts: list[ListedPrompt]) -> Iterator[tuple[float, ListedPrompt]]:
        first, cost = prompts[0], fmean(len(prompt.items) for prompt in prompts)
        share = len(prompts) / sum(len(each) for each in strata.values() if each[0].set == first.set)
        weight = _WEIGHT.get(first.stratum, 1) * share * _SPREAD.get(_kind(first), 1)
        for read, prompt in enumerate(prompts[FEWEST:], FEWEST):
            yield math.sqrt(read * (read + 1) * cost) / weight, prompt

    return (prompt for _, prompt in heapq.merge(*(queue(strata[n]) for n in names), key=lambda each: each[0]))
