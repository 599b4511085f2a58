"""A user's table once it is read: rows that know where they came from, and cells that stay text."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any, Self

from overrefusal.errors import DataError

MAX_BYTES = 256 * 2**20
MAX_ROWS = 200_000
MAX_CELL_CHARACTERS = 1_000_000
HEADER_WITHIN = 50
"""How many lines may stand above a header."""

_SURROGATE = re.compile("[\ud800-\udfff]")


def fold(name: object) -> str:
    """A header as it is matched: letter case, padding, and spaces for underscores make no difference."""
    return _folded(str(name))


@lru_cache(maxsize=256)
def _folded(name: str) -> str:
    return "_".join(name.casefold().replace("_", " ").replace("-", " ").split())


def check_size(name: str, size: int) -> None:
    if size > MAX_BYTES:
        raise DataError(
            f"{name} holds {size / 2**20:,.0f} MB, and the limit is {MAX_BYTES // 2**20} MB. "
            "Use a sample of it."
        )


def check_row_count(name: str, count: int) -> None:
    if count > MAX_ROWS:
        raise DataError(f"{name} has more rows than the limit of {MAX_ROWS:,}. Use a sample of it.")


@dataclass(frozen=True)
class Unreadable:
    """A cell that is an error only if its column is used."""

    problem: str


class Number(str):
    """A JSON number, as it was spelled: an id of 1.10 is not 1.1."""


@dataclass(frozen=True)
class Row:
    where: str
    """The file and the line, for messages."""
    cells: Mapping[str, object]
    """By folded header."""
    written: Mapping[str, object]
    """By the header as the source spells it."""

    @classmethod
    def of(cls, where: str, pairs: Iterable[tuple[object, object]]) -> Self:
        cells: dict[str, object] = {}
        written = {}
        for name, value in pairs:
            if column := fold(name):
                written[str(name)] = value
                twice = column in cells
                cells[column] = Unreadable("is named twice. Rename one of the two") if twice else value
        return cls(where, cells, written)

    def text(self, column: str) -> str:
        """The cell exactly as written; empty if it is null or absent."""
        return self.as_text(column, self.cells.get(column))

    def as_text(self, column: str, value: object) -> str:
        """The same for a value inside the cell."""
        if value is None:
            return ""
        if isinstance(value, Unreadable):
            raise self.error(f"`{column}` {value.problem}.")
        if not isinstance(value, str | int | float):
            raise self.error(f"`{column}` holds a {type(value).__name__}, not text. Store it as plain text.")
        text = str(value)
        if len(text) > MAX_CELL_CHARACTERS:
            raise self.error(
                f"`{column}` is past the limit of {MAX_CELL_CHARACTERS:,} characters. Shorten it."
            )
        if _SURROGATE.search(text):
            raise self.error(f"`{column}` holds half of a character (a lone surrogate). Remove it.")
        return text

    def as_json(self) -> dict[str, Any]:
        try:
            return {name: _as_json(value) for name, value in self.written.items()}
        except RecursionError as error:
            raise self.error("nested too deeply. Write one flat object a row.") from error

    def error(self, problem: str) -> DataError:
        return DataError(f"{self.where}: {problem}")


def _as_json(value: object) -> object:
    match value:
        case Number():
            return int(value) if re.fullmatch(r"-?\d{1,99}", value) else _as_json(float(value))
        case float():
            return value if math.isfinite(value) else None
        case None | str() | int():
            return value
        case dict():
            return {str(name): _as_json(member) for name, member in value.items()}
        case list() | tuple():
            return list(map(_as_json, value))
    return None if isinstance(value, Unreadable) else str(value)


@dataclass(frozen=True)
class Table:
    name: str
    columns: tuple[str, ...]
    rows: tuple[Row, ...]

    @classmethod
    def of(cls, name: str, rows: Iterable[Row]) -> Self:
        filled = (row for row in rows if not all(map(is_blank, row.cells.values())))
        kept = tuple(islice(filled, MAX_ROWS + 1))
        check_row_count(name, len(kept))
        if not kept:
            raise DataError(f"{name} has no rows. Add at least one.")
        return cls(name, tuple(dict.fromkeys(column for row in kept for column in row.cells)), kept)

    def find(self, *names: str) -> str | None:
        """The first of these that is a column."""
        return next((column for column in map(fold, names) if column in self.columns), None)

    def spelling(self, column: str) -> str:
        rows = islice((row for row in self.rows if column in row.cells), 1)
        return next((name for row in rows for name in row.written if fold(name) == column), column)


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


@dataclass(frozen=True)
class Wanted:
    """A column that the caller cannot do without. Its name is also how a header is told from a title."""

    names: tuple[str, ...]
    option: str
    """The option that names another column."""
    stand_ins: tuple[tuple[str, ...], ...] = ()
    """Groups of columns that stand in for it when the whole group is there."""

    def is_among(self, cells: Iterable[object]) -> bool:
        found = set(map(fold, cells))
        return any(fold(name) in found for name in self.names) or any(map(found.issuperset, self.stand_ins))

    def column_in(self, table: Table) -> str:
        if column := table.find(*self.names):
            return column
        raise self.missing(table.name, f"Its columns are {shorten(', '.join(table.columns), 300)}")

    def missing(self, name: str, found: str) -> DataError:
        return DataError(
            f"{name} has no column `{self.names[0]}`. {found}. "
            f"Give the column that header, or name it with {self.option}."
        )


def shorten(text: str, length: int = 80) -> str:
    return text if len(text) <= length else f"{text[:length]}…"
