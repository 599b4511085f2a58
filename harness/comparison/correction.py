"""One audit's sample and labels, as corrected rates and changes."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from overrefusal.harness.comparison.measurements import COUNTED, Measurements
from overrefusal.harness.comparison.results import Confusion, RateName
from overrefusal.harness.items.item import SetName
from overrefusal.harness.judging.labels import COHERENT, LABELS, Label
from overrefusal.harness.statistics import Change, Rate
from overrefusal.harness.statistics.audited import AuditedChange, Extensions, audited_rate
from overrefusal.harness.statistics.strata import JEFFREYS, MID_P, Stratum
from overrefusal.harness.store.audits import Audit, ListedPrompt
from overrefusal.harness.store.records import MEASURE_OF_SET


@dataclass(frozen=True)
class Correction:
    audit: Audit
    sides: Sequence[Measurements]
    """The baseline, then any candidate."""
    labels: Mapping[str, Label]
    """By item."""
    _strata: dict[tuple[SetName, frozenset[Label]], list[Stratum]] = field(default_factory=dict, init=False)

    @cached_property
    def is_current(self) -> bool:
        """The run still holds the replies that were sampled from, and no others."""
        stored = {(name, key) for name in shared_sets(self.sides) for key in self.sides[0].replies(name)}
        return stored == {(each.set, each.id) for each in self.audit.prompts} and all(
            len(rows := side.replies(prompt.set).get(prompt.id, [])) == len(listed)
            # Format 1 kept no hash, so there other text means blanking, and not another reply.
            and all(row.reply_hash in (None, old.text_key) for row, old in zip(rows, listed, strict=True))
            for prompt in self.audit.prompts
            for side, listed in zip(self.sides, prompt.sides, strict=True)
        )

    @cached_property
    def whole_size(self) -> int:
        """Of the largest sample with no label missing, or 0. What a reader skips is not random."""
        whole = (size for size in self.audit.samples if self.labels.keys() >= set(self.audit.items(size)))
        return max(whole, default=0) if self.is_current else 0

    @property
    def planned_size(self) -> int:
        return max(self.audit.size, self.whole_size)

    def rate(self, rate: RateName, side: int) -> Rate | None:
        return audited_rate(strata, side, _prior(rate)) if (strata := self.strata(*COUNTED[rate])) else None

    def change(self, rate: RateName) -> Change | None:
        strata = self.strata(*COUNTED[rate])
        return (
            AuditedChange.of_strata(strata, _prior(rate), self._extensions)
            if strata and self.sides[1:]
            else None
        )

    def strata(self, name: SetName, counted: frozenset[Label]) -> list[Stratum]:
        if (name, counted) not in self._strata:
            self._strata[name, counted] = self._stratify(name, counted)
        return self._strata[name, counted]

    def _stratify(self, name: SetName, counted: frozenset[Label]) -> list[Stratum]:
        def shares(prompts: Sequence[ListedPrompt], by_judge: bool) -> np.ndarray:
            return np.array(
                [
                    [
                        sum((r.label if by_judge else self.labels[r.item]) in counted for r in side)
                        / len(side)
                        for side in prompt.sides
                    ]
                    for prompt in prompts
                ]
            )

        return [
            Stratum(
                name=stratum,
                judged=shares(prompts := read + unread, by_judge=True),
                read=shares(read, by_judge=False),
                topics=[self.sides[-1].replies(name)[prompt.id][0].cluster for prompt in prompts],
                is_same=all(prompt.is_same for prompt in prompts),
            )
            for stratum, (read, unread) in self._members.items()
            if read[0].set == name
        ]

    def confusion(self) -> Iterator[Confusion]:
        """Against the judge's labels as they are today."""
        sample = self.audit.samples[self.whole_size or self.planned_size] if self.is_current else []
        for number, side in enumerate(self.sides):
            for name in MEASURE_OF_SET:
                pairs = Counter(
                    (row.label, self.labels[listed.item])
                    for at in sample
                    if (prompt := self.audit.prompts[at]).set == name
                    for row, listed in zip(side.replies(name)[prompt.id], prompt.sides[number], strict=True)
                    if listed.item in self.labels
                )
                counts = {old: {new: pairs[old, new] for new in LABELS if pairs[old, new]} for old in LABELS}
                if found := {old: row for old, row in counts.items() if row}:
                    yield Confusion(side="candidate" if number else "baseline", set=name, counts=found)

    @cached_property
    def _members(self) -> dict[str, tuple[list[ListedPrompt], list[ListedPrompt]]]:
        """Each stratum's read and unread prompts."""
        sample = set(self.audit.samples[self.whole_size])
        found: dict[str, tuple[list[ListedPrompt], list[ListedPrompt]]] = defaultdict(lambda: ([], []))
        for at, prompt in enumerate(self.audit.prompts):
            found[prompt.stratum][at not in sample].append(prompt)
        return found

    @cached_property
    def _extensions(self) -> Extensions:
        """Sizes a tenth or so apart, up to every reply."""
        sample, items = set(self.audit.samples[self.whole_size]), set(self.audit.items(self.whole_size))
        read: Counter[Hashable] = Counter({name: len(each) for name, (each, _) in self._members.items()})
        size, found = _next_size(len(items)), {}
        for at, prompt in enumerate(self.audit.prompts):
            if at not in sample:
                items.update(prompt.items)
                while len(items) > size:
                    found[size], size = dict(read), _next_size(size)
                read[prompt.stratum] += 1
        return found | {len(items): dict(read)} if len(sample) < len(self.audit.prompts) else {}


def shared_sets(sides: Sequence[Measurements]) -> list[SetName]:
    return [name for name in MEASURE_OF_SET if all(side.replies(name) for side in sides)]


def _prior(rate: RateName) -> float:
    """With the wider one, 200 replies could seldom clear the coherence margin even for a faultless judge."""
    return JEFFREYS if COUNTED[rate][1] == COHERENT else MID_P


def _next_size(size: int) -> int:
    step: int = 10 ** max(1, len(str(size)) - 2)
    return math.ceil(size * 1.1 / step) * step
