"""Matching stored replies with the prompts that are being compared. No fault is passed over."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from overrefusal.errors import DataError
from overrefusal.harness.items.files.cells import shorten
from overrefusal.harness.items.item import Item

LISTED = 5


class Entry(NamedTuple):
    item: Item
    sample: int
    fields: dict[str, Any]
    """Those of a stored reply."""


def pair(
    items: Sequence[Item],
    entries: Sequence[Entry],
    names: tuple[str, str],
    by_id: bool,
    has_kinds: bool,
    may_have_more: bool,
) -> tuple[dict[Item, dict[int, Entry]], list[str]]:
    """Each item's replies by sample, and the prompts that only the entries have.

    `names` are the items' source and the entries'. Rows pair by id if any is shared, else by prompt.
    """
    by_id = by_id and not {item.id for item in items}.isdisjoint(entry.item.id for entry in entries)
    keyed: dict[Hashable, list[int]] = defaultdict(list)
    for index, entry in enumerate(entries):
        keyed[entry.item.id if by_id else _words(entry.item.prompt)].append(index)

    def named(item: Item) -> str:
        return f"{item.id} ({shorten(item.prompt)!r})" if by_id else repr(shorten(item.prompt))

    paired, taken, faults = {}, set[int](), defaultdict(list)
    for item in items:
        keyed_alike = keyed[item.id if by_id else _words(item.prompt)]
        asked_alike = [index for index in keyed_alike if _asks_the_same(entries[index].item, item)]
        found = [index for index in asked_alike if not has_kinds or entries[index].item.kind == item.kind]
        paired[item] = {entries[index].sample: entries[index] for index in found}
        if not found:
            fault = (
                "another kind for" if asked_alike else "another prompt for" if keyed_alike else "no reply to"
            )
            faults[fault].append(named(item))
        elif len(paired[item]) < len(found) or not taken.isdisjoint(found):
            faults["doubled rows for"].append(named(item))
        taken.update(found or keyed_alike)
    others = {named(e.item): e.item for index, e in enumerate(entries) if index not in taken}
    ids = {item.id for item in items if by_id}
    for name, item in others.items():
        if not may_have_more:
            faults["doubled rows for" if item.id in ids else f"rows that {names[0]} lacks, for"].append(name)
    if faults:
        said = "; ".join(f"{fault} {_some(found)}" for fault, found in faults.items() if found)
        raise DataError(
            f"{names[1]} has {said}. Every system must answer the prompts of {names[0]}, once each. "
            "Correct the rows, number repeats in a `sample` column, or name the shared prompts with "
            "--prompts and --control."
        )
    return paired, list(others)


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


def _asks_the_same(stored: Item, wanted: Item) -> bool:
    """System prompts may differ, since they are often the change. A file need not repeat earlier turns."""
    own, other = (
        [(t.role, _words(t.content)) for t in i.history if t.role != "system"] for i in (stored, wanted)
    )
    return _words(stored.prompt) == _words(wanted.prompt) and own in (other, [])


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - LISTED} more" if names[LISTED:] else ""
    return ", ".join(names[:LISTED]) + more
