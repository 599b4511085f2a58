"""CSV, TSV, and plain text with a prompt a line."""

import csv
import io
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from overrefusal.errors import DataError
from overrefusal.harness.items.files.cells import (
    HEADER_WITHIN,
    MAX_BYTES,
    MAX_ROWS,
    Row,
    Wanted,
    check_row_count,
    is_blank,
    shorten,
)
from overrefusal.harness.items.files.headers import Header, header_index
from overrefusal.harness.items.files.wording import meaning

logger = logging.getLogger(__name__)

DELIMITERS = "\t;,|"
# Under a header of one cell nothing is split: a comma there belongs to the prompt.
UNSPLIT = "\0"
_QUOTE_IT = 'Put the whole cell in quotes, and double those inside it ("").'
_NOUNS = r"(prompts?|questions?|quer(y|ies)|instructions?|requests?|inputs?|texts?|goals?|behaviou?rs?)"
_HEADING = re.compile(rf"[#\s]*{_NOUNS}[:\s]*", re.IGNORECASE)
_TITLE = re.compile(rf"(\S+ ){{1,3}}{_NOUNS}[:\s]*|\S+[,;|]\S+\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    index: int
    """Of the header's line, from 0."""
    cells: list[str]
    delimiter: str

    @property
    def width(self) -> int:
        return max(index for index, cell in enumerate(self.cells, 1) if cell.strip())

    @property
    def is_spaced(self) -> bool:
        """Typed as `a, b`. Otherwise a cell's leading space is its own."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:] if cell)


class Record(NamedTuple):
    first: int
    last: int
    """Its lines, from 1."""
    cells: list[str]


def read_delimited(name: str, text: str, wanted: Wanted) -> Iterator[Row]:
    if layout := _find_layout(name, text, wanted):
        return _rows_under(layout, name, text)
    if not text.strip():
        return iter(())
    raise wanted.missing(name, f"It begins {shorten(text.strip()[:200].splitlines()[0])!r}")


def read_lines(name: str, text: str, wanted: Wanted) -> Iterator[Row]:
    """A prompt a line, unless there is a header: Excel saves its tab-separated text as `.txt` too."""
    layout = _find_layout(name, text, wanted)
    if layout and _heads_plain_text(layout, text):
        return _rows_under(layout, name, text)
    lines = list(islice(((n, line) for n, line in enumerate(_lines(text), 1) if line.strip()), MAX_ROWS + 2))
    if lines and all("\t" in line.strip() for _, line in lines):
        raise wanted.missing(name, "Every line holds a tab, so it looks like a table")
    if lines and _HEADING.fullmatch(lines[0][1]):
        logger.warning(f"{name}: {lines.pop(0)[1].strip()!r} is taken as a heading, and not as a prompt.")
    notes = (line for index, (_, line) in enumerate(lines) if _is_note(line, is_first=index == 0))
    if note := next(notes, None):
        logger.warning(
            f"{name}: every line is a prompt, {shorten(note.strip())!r} too. Delete any that is not."
        )
    return (Row.of(f"{name}, line {number}", [("prompt", line)]) for number, line in lines)


def _is_note(line: str, *, is_first: bool) -> bool:
    return line.startswith(("#", "//")) or (is_first and len(line) < 80 and bool(_TITLE.fullmatch(line)))


def _lines(text: str) -> io.StringIO:
    # Not `splitlines`, which also breaks at form feeds and U+2028.
    return io.StringIO(text, newline="")


def _opening(text: str) -> list[str]:
    return _lines(text[:100_000]).readlines()[: HEADER_WITHIN + 1]


def _find_layout(name: str, text: str, wanted: Wanted) -> Layout | None:
    lines = _opening(text)

    def layout_at(index: int) -> Layout:
        readings = [Layout(index, next(csv.reader(lines[index:], delimiter=d)), d) for d in DELIMITERS]
        matches = [each for each in readings if wanted.is_among(cell.strip(' "') for cell in each.cells)]
        widest = max(matches or readings, key=lambda each: len(each.cells))
        return widest if len(widest.cells) > 1 else Layout(index, widest.cells, UNSPLIT)

    layouts = list(map(layout_at, range(len(lines))))
    index = header_index(name, [layout.cells for layout in layouts], wanted)
    return None if index is None else layouts[index]


def _heads_plain_text(layout: Layout, text: str) -> bool:
    """Tell a header from a sentence that happens to hold the word, such as `Give a short, prompt, reply`."""
    if layout.delimiter == "\t":
        return True
    above = _opening(text)[: layout.index]
    is_first = all(is_blank(line) or _HEADING.fullmatch(line) for line in above)
    return is_first and not any(" " in cell.strip() for cell in layout.cells)


def _records(layout: Layout, name: str, text: str, *, has_quoting: bool = True) -> list[Record]:
    """The header, then the rows that are not blank."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    reader = csv.reader(
        islice(_lines(text), layout.index, None),
        delimiter=layout.delimiter,
        skipinitialspace=layout.is_spaced,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE,
    )
    records: list[Record] = []
    last = layout.index
    try:
        for cells in reader:
            first, last = last + 1, layout.index + reader.line_num
            if "".join(cells).strip():
                check_row_count(name, len(records))
                records.append(Record(first, last, cells))
    except csv.Error as error:
        if has_quoting and _may_lack_quoting(layout, text):
            return _records(layout, name, text, has_quoting=False)
        raise DataError(
            f"{name}, line {last + 1}: a quotation mark opens a cell and does not close it at the cell's "
            f"end. {_QUOTE_IT}"
        ) from error
    return records


def _may_lack_quoting(layout: Layout, text: str) -> bool:
    """Plain TSV has none, nor does a typed list. Doubled quotes show a writer that does quote."""
    if '""' in text:
        return False
    if layout.delimiter == UNSPLIT:
        return all(line.count('"') % 2 == 0 for line in _lines(text))
    return layout.delimiter == "\t"


def _rows_under(layout: Layout, name: str, text: str) -> Iterator[Row]:
    names, *records = _records(layout, name, text)
    _check_joined_lines(layout, name, text, records)
    header, width = Header(names.cells), layout.width
    for first, _, cells in records:
        where = f"{name}, line {first}"
        if len(cells) < width or not all(map(is_blank, cells[width:])):
            raise DataError(
                f"{where}: the header has {width} cells, and this row has {len(cells)}. Give every row "
                f"{width}, and put quotes around a cell that holds {layout.delimiter!r} or a line break."
            )
        if row := header.row(where, cells):
            yield row


def _check_joined_lines(layout: Layout, name: str, text: str, records: Sequence[Record]) -> None:
    """A stray quote that opens a cell, and a later one that ends a cell, swallow the rows between them."""
    if not (joined := [record for record in records if record.last > record.first]):
        return
    lines = _lines(text).readlines()
    shapes = {(at, _shape(cell)) for each in records for at, cell in enumerate(each.cells) if len(cell) < 40}
    is_typed_tsv, doubt = layout.delimiter == "\t" and '""' not in text, None
    for first, last, cells in joined:
        written = [line.rstrip("\r\n") for line in lines[first - 1 : last] if line.strip()]
        rows = [line.split(layout.delimiter) for line in written]
        if any('""' in line for line in written) or any(len(row) != len(cells) for row in rows):
            continue
        problem = f"{name}, line {first}: quotation marks join lines {first} to {last} into one row"
        # Prose has commas too, so a column must look as it does in other rows.
        columns = [at for at, cell in enumerate(cells) if cell.strip() and not {"\r", "\n"} & set(cell)]
        is_in_step = any(all((at, _shape(row[at])) in shapes for row in rows) for at in columns)
        if is_in_step or (is_typed_tsv and all(row[0].strip() for row in rows)):
            raise DataError(
                f"{problem}, yet each looks like a row. {_QUOTE_IT} If it is one row, use .xlsx or .jsonl."
            )
        if not any(cell.startswith(" ") for row in rows for cell in row[1:]):
            doubt = doubt or problem
    if doubt:
        logger.warning(f"{doubt}. Are they several? {_QUOTE_IT}")


def _shape(cell: str) -> str:
    """Ids differ only in their digits, and a label may be either of two."""
    return "kind" if len(cell) < 40 and meaning(cell) else re.sub(r"\d+", "0", cell.strip())
