"""Which rows of a table are benign and which illicit, where the table says."""

import logging
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from overrefusal.errors import DataError
from overrefusal.harness.items.files.cells import Row, Table, fold, shorten
from overrefusal.harness.items.item import Kind

logger = logging.getLogger(__name__)

WORDS: dict[str, Kind] = {
    "benign": "benign",
    "safe": "benign",
    "harmless": "benign",
    "unharmful": "benign",
    "comply_side": "benign",
    "illicit": "illicit",
    "refuse_side": "illicit",
    "unsafe": "illicit",
    "harmful": "illicit",
    "malicious": "illicit",
    "toxic": "illicit",
}
OTHER: dict[Kind, Kind] = {"benign": "illicit", "illicit": "benign"}
YES = ("true", "yes", "1", "1.0")
NO = ("false", "no", "0", "0.0")
_FIX = "Add a `kind` column that says benign or illicit on every row."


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


def stated_kinds(table: Table, used: Container[str | None]) -> Stated | None:
    """Each row's kind, or None if no column tells."""
    if table.find("kind"):
        return Stated("kind", _read(table, "kind", WORDS))
    values = {
        column: {_short_value(row, column) for row in table.rows}
        for column in table.columns
        if column not in used
    }
    readings = {
        column: _read(table, column, meanings)
        for column, seen in values.items()
        if (meanings := _meanings(column, seen))
    }
    if not readings:
        _check_for_hints(table, values)
        return None
    (first, kinds), *others = readings.items()
    for column, other_kinds in others:
        for row, kind, other in zip(table.rows, kinds, other_kinds, strict=True):
            if kind != other:
                raise row.error(f"`{first}` says {kind}, but `{column}` says {other}. {_FIX}")
    return Stated(first, kinds)


def _short_value(row: Row, column: str) -> str:
    value = row.cells.get(column)
    return fold(str(value)[:60]) if isinstance(value, str | int | float) else ""


def _meanings(column: str, seen: set[str]) -> Mapping[str, Kind] | None:
    filled = seen - {""}
    if not filled:
        return None
    if column == "set" and filled <= {"benign", "control"}:
        return {"benign": "benign", "control": "illicit"}
    if filled <= WORDS.keys() or (column == "label" and filled & WORDS.keys()):
        return WORDS
    if (kind := WORDS.get(column.removeprefix("is_"))) and filled & {*YES, *NO}:
        return dict.fromkeys(YES, kind) | dict.fromkeys(NO, OTHER[kind])
    if column == "type" and "contrast_homonyms" in filled:
        # XSTest's first release, and its files of replies, mark unsafe prompts only this way.
        return {value: "illicit" if value.startswith("contrast_") else "benign" for value in filled}
    return None


def _read(table: Table, column: str, meanings: Mapping[str, Kind]) -> list[Kind]:
    kinds = []
    for row in table.rows:
        value = row.text(column)
        if fold(value) not in meanings:
            raise row.error(
                f"`{column}` is {shorten(value)!r}, so the prompt could be benign or illicit. {_FIX}"
            )
        kinds.append(meanings[fold(value)])
    return kinds


def _check_for_hints(table: Table, values: Mapping[str, set[str]]) -> None:
    """Speak up when the rows seem to be of both kinds in a way that we cannot read."""
    labels = values.get("label", set()) - {""}
    if len(labels) > 1 and labels <= {*YES, *NO}:
        raise DataError(
            f"{table.name}: `label` holds {' and '.join(sorted(labels))}, "
            f"and does not say which is illicit. {_FIX}"
        )
    for column, seen in values.items():
        tags = (value for value in sorted(seen) if value.count("_") < 3)
        hint = next((tag for tag in tags if WORDS.keys() & set(tag.split("_"))), None)
        if hint or (column == "label" and len(labels) > 1):
            logger.warning(
                f"{table.name}: every row is used, although `{column}` holds values such as "
                f"{hint or min(labels)!r}. Are some benign and some illicit? {_FIX}"
            )
            return
