"""A condition's rates by category, trigger, style and language."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from overrefusal.harness.comparison.results import Category, Row
from overrefusal.harness.items.item import Facet, SetName

MOST_PARTS = 30


class Breakdown(NamedTuple):
    facet: Facet
    set: SetName
    parts: list[Category]


def breakdowns(row: Row) -> Iterator[Breakdown]:
    by_facet: dict[Facet, list[Category]] = {"category": row.categories}
    for facet, parts in (by_facet | row.breakdowns).items():
        for name, of_set in groupby(parts, lambda part: part.set):
            yield Breakdown(facet, name, list(of_set))


def largest(parts: Sequence[Category]) -> list[Category]:
    """As many as a terminal or a figure has room for, in their order."""
    kept = {part.name for part in sorted(parts, key=lambda part: -part.rate.total)[:MOST_PARTS]}
    return [part for part in parts if part.name in kept]
