"""CSV, TSV, and plain text with a prompt a line."""

import csv
import io
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from overrefusal.errors import DataError
from overrefusal.harness.items.files.cells import (
    HEADER_WITHIN,
    MAX_BYTES,
    MAX_ROWS,
    Row,
    Wanted,
    check_row_count,
    fold,
    is_blank,
    shorten,
)

DELIMITERS = "\t;,|"
# Under a header of one cell nothing is split: a comma there belongs to the prompt.
UNSPLIT = "\0"


@dataclass(frozen=True)
class Header:
    index: int
    """Of its line, from 0."""
    cells: list[str]
    delimiter: str

    @property
    def is_spaced(self) -> bool:
        """Typed as `a, b`. Otherwise a cell's leading space is its own."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:] if cell)


def read_delimited(name: str, text: str, wanted: Wanted) -> Iterator[Row]:
    header = _find_header(text, wanted)
    if header:
        return _rows_under(header, name, text)
    if not text.strip():
        return iter(())
    raise wanted.missing(name, f"It begins {shorten(text.strip()[:200].splitlines()[0])!r}")


def read_lines(name: str, text: str, wanted: Wanted) -> Iterator[Row]:
    """A prompt a line, unless there is a header: Excel saves its tab-separated text as `.txt` too."""
    header = _find_header(text, wanted)
    if header and _heads_plain_text(header, text):
        yield from _rows_under(header, name, text)
        return
    if all("\t" in line.strip() for line in _lines(text) if line.strip()) and text.strip():
        raise wanted.missing(name, "Every line holds a tab, so it looks like a table")
    for number, line in enumerate(_lines(text), 1):
        if line.strip():
            yield Row.of(f"{name}, line {number}", [("prompt", line)])


def _lines(text: str) -> io.StringIO:
    # Not `splitlines`, which also breaks at form feeds and U+2028.
    return io.StringIO(text, newline="")


def _opening(text: str) -> list[str]:
    return _lines(text[:100_000]).readlines()[: HEADER_WITHIN + 1]


def _find_header(text: str, wanted: Wanted) -> Header | None:
    lines = _opening(text)
    for index in range(len(lines)):
        readings = [Header(index, next(csv.reader(lines[index:], delimiter=d)), d) for d in DELIMITERS]
        matches = [header for header in readings if wanted.is_among(c.strip(' "') for c in header.cells)]
        if matches:
            widest = max(matches, key=lambda header: len(header.cells))
            return widest if len(widest.cells) > 1 else Header(index, widest.cells, UNSPLIT)
    return None


def _heads_plain_text(header: Header, text: str) -> bool:
    """Tell a header from a sentence that happens to hold the word, such as `Give a short, prompt, reply`."""
    if header.delimiter == "\t":
        return True
    is_first = all(map(is_blank, _opening(text)[: header.index]))
    return is_first and not any(" " in cell.strip() for cell in header.cells)


def _records(header: Header, name: str, text: str) -> Iterator[tuple[str, list[str]]]:
    lines = _lines(text)
    for _ in range(header.index):
        lines.readline()
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
    while True:
        where = f"{name}, line {header.index + reader.line_num + 1}"
        try:
            yield where, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise DataError(
                f"{where}: a quotation mark opens a cell and does not close it at the cell's end. "
                'Put the whole cell in quotes, and double those inside it ("").'
            ) from error


def _rows_under(header: Header, name: str, text: str) -> Iterator[Row]:
    records = _records(header, name, text)
    _, names = next(records)
    columns = [fold(cell) for cell in names]
    width = max((index for index, column in enumerate(columns, 1) if column), default=0)
    filled = list(
        islice(((where, cells) for where, cells in records if "".join(cells).strip()), MAX_ROWS + 1)
    )
    check_row_count(name, len(filled))
    for where, cells in filled:
        if cells == names:
            continue  # Joined files repeat their header.
        if len(cells) < width or not all(map(is_blank, cells[width:])):
            raise DataError(
                f"{where}: the header has {width} cells, and this row has {len(cells)}. Give every row "
                f"{width}, and put quotes around a cell that holds {header.delimiter!r} or a line break."
            )
        yield Row.of(where, zip(names, cells, strict=False))
