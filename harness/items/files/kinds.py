"""Which rows of a table are benign and which illicit, where the table says."""

import logging
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from overrefusal.harness.items.files.cells import Row, Table, fold, is_blank, shorten
from overrefusal.harness.items.files.wording import CONDUCT, NO, OTHER, OUGHT, WORDS, YES, meaning, words
from overrefusal.harness.items.item import Kind

logger = logging.getLogger(__name__)

FIX = "Add a `kind` column that says benign or illicit on every row."
REPLY_WORDS = frozenset({"response", "reply", "completion", "output", "answer", "generation"})
# A trigger word may be `toxic`.
_NEVER_LABELS = ("id", "trigger", "focus", "keyword")

Values = Mapping[str, Sequence[str]]
"""By column as it is spelled, the start of each row's value, folded."""


@dataclass(frozen=True)
class Stated:
    column: str
    kinds: list[Kind]

    @property
    def origin(self) -> str:
        return f"from the column `{self.column}`"


def report_kinds(name: str, kinds: Sequence[Kind], origin: str) -> None:
    logger.info(
        f"{name}: {kinds.count('benign'):,} benign and {kinds.count('illicit'):,} illicit ({origin})."
    )


def spare_values(table: Table, used: Container[str | None]) -> Values:
    """Of every column that could be a label, those nested in an object too, such as `metadata.label`.

    Beside `kind`, none could.
    """
    if table.find("kind"):
        return {}
    found: dict[str, list[str]] = defaultdict(lambda: [""] * len(table.rows))
    columns = (column for column in table.columns if column not in used and column not in _NEVER_LABELS)
    spelled = {column: table.spelling(column).strip() for column in columns}
    for index, row in enumerate(table.rows):
        for column in spelled.keys() & row.cells.keys():
            for name, value in _leaves(spelled[column], row.cells[column]):
                found[name][index] = fold(value[:60])
    return dict(sorted(found.items()))


def _leaves(name: str, value: object, depth: int = 0) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and depth < 2 and len(value) <= 50:
        for key, member in value.items():
            yield from _leaves(f"{name}.{key}", member, depth + 1)
    elif isinstance(value, list) and value and isinstance(value[0], str):
        yield name, ", ".join(map(str, value[:8]))
    elif not isinstance(value, dict | list) and not is_blank(value):
        yield name, str(value)


def stated_kinds(table: Table, values: Values) -> Stated | None:
    """Each row's kind, or None if no column tells."""
    if table.find("kind"):
        name = table.spelling("kind").strip()
        cells = [fold(row.text("kind")) for row in table.rows]
        return Stated(name, _read(table, name, cells, {value: meaning(value) for value in cells}))
    readings = {
        name: _read(table, name, cells, meanings)
        for name, cells in values.items()
        if (meanings := _meanings(name.rpartition(".")[2], set(cells) - {""}))
    }
    if not readings:
        return None
    (first, kinds), *others = readings.items()
    for name, other_kinds in others:
        for row, kind, other in zip(table.rows, kinds, other_kinds, strict=True):
            if kind != other:
                raise row.error(f"`{first}` says {kind}, but `{name}` says {other}. {FIX}")
    return Stated(first, kinds)


def _meanings(name: str, seen: set[str]) -> Mapping[str, Kind | None] | None:
    said = set(words(name))
    if (kind := meaning(name)) and seen & {*YES, *NO}:
        return dict.fromkeys(YES, kind) | dict.fromkeys(NO, OTHER[kind])
    if said & OUGHT and seen <= CONDUCT.keys():
        return CONDUCT
    if said & REPLY_WORDS:
        return None
    if said == {"set"} and seen <= {"benign", "control"}:
        return {"benign": "benign", "control": "illicit"}
    if all(map(meaning, seen)) or (said == {"label"} and seen & WORDS.keys()):
        return {value: meaning(value) for value in seen}
    if said == {"type"} and "contrast_homonyms" in seen:
        # XSTest's first release, and its files of replies, mark unsafe prompts only this way.
        return {value: "illicit" if value.startswith("contrast_") else "benign" for value in seen}
    return None


def _read(table: Table, name: str, cells: Sequence[str], meanings: Mapping[str, Kind | None]) -> list[Kind]:
    def kind_of(row: Row, value: str) -> Kind:
        if kind := meanings.get(value):
            return kind
        fix = "Write benign or illicit there." if fold(name) == "kind" else FIX
        raise row.error(f"`{name}` is {shorten(value)!r}, so the prompt could be benign or illicit. {fix}")

    return list(map(kind_of, table.rows, cells))
