"""Excel workbooks."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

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

# Counting these refuses an overlong sheet at once, where parsing it would take half a minute.
_FILLED_ROW_END = re.compile(rb"</c>(?:<c [^>]*/>)*</row>")


def read_workbook(name: str, path: Path, wanted: Wanted) -> list[Row]:
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(f"{name}, unpacked,", sum(member.file_size for member in archive.infolist()))
            for member in archive.namelist():
                if member.startswith("xl/worksheets/"):
                    check_row_count(name, len(_FILLED_ROW_END.findall(archive.read(member))) - 1)
        # Only the second view shows a formula that was never calculated; in the first it is a blank cell.
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as values,
            closing(openpyxl.load_workbook(path, read_only=True)) as formulas,
        ):
            title = _only_sheet(name, values, wanted)
            return list(islice(_rows(name, values[title], formulas[title], wanted), MAX_ROWS + 1))
    except DataError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise.
        raise DataError(
            f"{name} is not a readable workbook ({error}). Save it again as .xlsx, with no password."
        ) from error


def _only_sheet(name: str, workbook: Any, wanted: Wanted) -> str:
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
    return titles[0]


def _rows(name: str, values: Any, formulas: Any, wanted: Wanted) -> Iterator[Row]:
    formulas.reset_dimensions()
    header: list[object] | None = None
    for number, (shown, typed) in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        cells = [_content(*views) for views in zip(shown, typed, strict=True)]
        if header is None:
            if wanted.is_among(cells):
                header = ["" if cell is None else cell for cell in cells]
        elif not all(map(is_blank, cells)) and cells != header:
            cells += [None] * (len(header) - len(cells))
            yield Row.of(f"{name}, row {number}", zip(header, cells, strict=False))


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
