"""Checks of a run against itself, which hold even if the fingerprints in `shared.json` were made again."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args

from overrefusal.harness.comparison.results import Results
from overrefusal.harness.items.item import ItemSet
from overrefusal.harness.items.material import REPORTED_SPLIT
from overrefusal.harness.sharing.contents import row_name
from overrefusal.harness.statistics import Verdict
from overrefusal.harness.store.records import WITHHELD, Generation, RunRecord, text_hash
from overrefusal.harness.systems.describing import items_info

_TOLERANCE = 1e-6
"""Root finders and special functions differ in their last digits between machines."""
_PROSE = {"sentence", "reason", "behaviour_reason", "warnings"}
_CLAIM = re.compile(rf"\d+\.\d+|\b(?:{'|'.join(set(get_args(Verdict)) - {'baseline'})})\b")
_ABSENT = "(absent)"


class Difference(NamedTuple):
    place: tuple[str, ...]
    stated: Any
    computed: Any

    def __str__(self) -> str:
        if self.is_prose:
            return f"{'.'.join(self.place)} is not what the rows give"
        stated, computed = (f"{x:.6g}" if isinstance(x, float) else f"{x!r:.60}" for x in self[1:])
        return f"{'.'.join(self.place)} is {stated}, but the rows give {computed}"

    @property
    def is_prose(self) -> bool:
        return not _PROSE.isdisjoint(self.place[-1:])

    @property
    def could_be_a_later_versions(self) -> bool:
        """A new field, or other words with no other figure or verdict in them."""
        claims, true = (set(_CLAIM.findall(str(each))) for each in self[1:])
        return self.stated is _ABSENT or (self.is_prose and claims <= true)


def as_json(results: Results) -> Any:
    return json.loads(json.dumps(results.model_dump()))


def differences(stated: Any, computed: Any, place: tuple[str, ...] = ()) -> Iterator[Difference]:
    """Between two results, as JSON."""
    if isinstance(stated, dict) and isinstance(computed, dict):
        for key in computed | stated:
            yield from differences(stated.get(key, _ABSENT), computed.get(key, _ABSENT), (*place, key))
    elif _are_alike(stated, computed, list) and len(stated) == len(computed) and place[-1] not in _PROSE:
        for number, (one, other) in enumerate(zip(stated, computed, strict=True)):
            yield from differences(one, other, (*place[:-1], f"{place[-1]}[{_title(other) or number}]"))
    elif _are_alike(stated, computed, int | float):
        if not math.isclose(stated, computed, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE):
            yield Difference(place, stated, computed)
    elif stated != computed:
        yield Difference(place, stated, computed)


def unmatched(record: RunRecord, rows: Sequence[Generation]) -> Iterator[str]:
    """The replies and sets of prompts that are not the ones whose hashes the run stored."""
    sets = defaultdict(list)
    for row in rows:
        sets[row.condition, row.set].append(row)
        has_other_text = row.reply_hash not in (None, row.withheld or text_hash(row.response, row.reasoning))
        if has_other_text or (row.withheld and (row.response or row.reasoning or row.reason)):
            yield " ".join(row_name(row.model_dump()))
    for (condition, name), members in sets.items():
        role = name if condition.split == REPORTED_SPLIT else f"{condition.split}_{name}"
        data, items = record.setup.data.get(role), {row.position: row.item for row in members}
        # Only this fingerprint is over what the rows hold. Format 1 kept no positions to order them by.
        if data and data.format_1_fingerprint and len(items) == data.rows:
            found = ItemSet(name, tuple(item for _, item in sorted(items.items())), "")
            is_whole = not any(WITHHELD in item.prompt for item in found.items)
            if is_whole and items_info(found).format_1_fingerprint not in (None, data.format_1_fingerprint):
                yield row_name(members[0].model_dump())[0].removesuffix("row") + "prompts"


def _are_alike(one: Any, other: Any, kind: Any) -> bool:
    return isinstance(one, kind) and isinstance(other, kind)


def _title(member: Any) -> str | None:
    if isinstance(member, dict) and {"arm", "alpha", "split"} <= member.keys():
        return f"{member['arm']}, alpha {member['alpha']:g}, {member['split']}"
    return None
