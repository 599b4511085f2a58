"""Excel workbooks."""

import io
import re
import shutil
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import IO, Any

import openpyxl
from openpyxl.utils.escape import unescape

from overrefusal.errors import DataError
from overrefusal.harness.items.files.cells import (
    HEADER_WITHIN,
    MAX_ROWS,
    Row,
    Unreadable,
    Wanted,
    check_row_count,
    check_size,
    is_blank,
    shorten,
)
from overrefusal.harness.items.files.headers import Header, header_index

_CHUNK_BYTES = 2**18
_CONTENT_ENDS = (b"v>", b"is>", b"f>")
_BLANK_CELL = re.compile(rb'<(?:\w+:)?c r="[^>]*(?:/>|></(?:\w+:)?c>)')
_BLANK_ROW = re.compile(rb'<(?:\w+:)?row r="[^>]*(?:/>|></(?:\w+:)?row>)')
_ROW = re.compile(rb"<(?:\w+:)?row[ >]")
_UP_TO_LAST_ROW = re.compile(rb"(?s).*<(?=(?:\w+:)?row[ >])")


def read_workbook(name: str, path: Path, wanted: Wanted) -> list[Row]:
    try:
        content = _without_blank_rows(name, path)
        # Only the second view shows a formula that was never calculated; in the first it is a blank cell.
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),
            closing(openpyxl.load_workbook(content, read_only=True, data_only=True)) as values,
            closing(openpyxl.load_workbook(content, read_only=True)) as formulas,
        ):
            title, header = _only_sheet(name, values, wanted)
            return list(islice(_rows(name, values[title], formulas[title], header), MAX_ROWS + 1))
    except DataError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise.
        raise DataError(
            f"{name} is not a readable workbook ({error}). Save it again as .xlsx, with no password."
        ) from error


def _without_blank_rows(name: str, path: Path) -> io.BytesIO:
    """Formatting a whole column can leave a million rows, which openpyxl would take half a minute over."""
    content = io.BytesIO()
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(content, "w") as copy:
        check_size(f"{name}, unpacked,", sum(member.file_size for member in archive.infolist()))
        for member in dict.fromkeys(archive.namelist()):
            with archive.open(member) as source, copy.open(member, "w") as target:
                if re.fullmatch(r"xl/worksheets/[^/]+", member):
                    target.writelines(_filled_parts(name, source))
                else:
                    shutil.copyfileobj(source, target)
    return content


def _filled_parts(name: str, sheet: IO[bytes]) -> Iterator[bytes]:
    rest, rows = b"", 0
    while chunk := sheet.read(max(_CHUNK_BYTES, len(rest))):
        rest += chunk
        last_row = found.end() - 1 if (found := _UP_TO_LAST_ROW.match(rest)) else 0
        part, rest = rest[:last_row], rest[last_row:]
        if not _ROW.match(part) or any(end in part for end in (*_CONTENT_ENDS, b"sheetData")):
            part = _BLANK_ROW.sub(b"", _BLANK_CELL.sub(b"", part))
            rows += len(_ROW.findall(part))
            check_row_count(name, rows - HEADER_WITHIN - 1)
            yield part
    yield _BLANK_ROW.sub(b"", _BLANK_CELL.sub(b"", rest))


def _only_sheet(name: str, workbook: Any, wanted: Wanted) -> tuple[str, int]:
    """Its title, and the index of its header."""
    openings = {}
    for sheet in workbook.worksheets:
        if sheet.sheet_state == "visible":
            sheet.reset_dimensions()  # Some writers understate them, which would drop rows.
            openings[sheet.title] = list(islice(sheet.iter_rows(values_only=True), HEADER_WITHIN + 1))
    titles: list[str] = [title for title, rows in openings.items() if any(map(wanted.is_among, rows))]
    if len(titles) > 1:
        raise DataError(f"{name} has prompts on several sheets ({', '.join(titles)}). Keep one sheet a file.")
    if not titles:
        filled = ([str(c) for c in row if not is_blank(c)] for rows in openings.values() for row in rows)
        raise wanted.missing(name, f"It begins {shorten(', '.join(next(filter(None, filled), [])))!r}")
    return titles[0], header_index(name, openings[titles[0]], wanted) or 0


def _rows(name: str, values: Any, formulas: Any, start: int) -> Iterator[Row]:
    formulas.reset_dimensions()
    views = islice(enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1), start, None)
    rows = ((number, list(map(_content, shown, typed))) for number, (shown, typed) in views if shown)
    header = Header(next(rows)[1])
    for number, cells in rows:
        if not all(map(is_blank, cells)) and (row := header.row(f"{name}, row {number}", cells)):
            yield row


def _content(shown: Any, typed: Any) -> object:
    value = shown.value
    if shown.data_type == "e":
        return Unreadable(f"shows the error {value}. Format the cell as text and type it again")
    if value is None and typed.data_type == "f" and shown.data_type != "str":
        return Unreadable("is a formula with no saved result. Format the cell as text, or save it from Excel")
    if isinstance(value, str):
        return unescape(value)
    if type(value) is int and re.fullmatch("0+", shown.number_format):
        return str(value).zfill(len(shown.number_format))
    return value
