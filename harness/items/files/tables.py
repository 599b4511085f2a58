"""Reading a user's file, in any of the formats that we take, as a table."""

import codecs
import logging
import re
from collections.abc import Iterable
from pathlib import Path

from overrefusal.errors import DataError
from overrefusal.harness.items.files.cells import Row, Table, Wanted, check_size, shorten
from overrefusal.harness.items.files.delimited import read_delimited, read_lines
from overrefusal.harness.items.files.json_rows import read_json

logger = logging.getLogger(__name__)

TEXT_READERS = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".txt": read_lines,
}
SUFFIXES = (*TEXT_READERS, ".xlsx", ".parquet")
WESTERN_EXCEL = "windows-1252"


def read_table(path: Path, wanted: Wanted, encoding: str | None = None) -> Table:
    return Table.of(str(path), read_rows(str(path), path, wanted, encoding))


def read_rows(name: str, path: Path, wanted: Wanted, encoding: str | None) -> Iterable[Row]:
    suffix = path.suffix.lower()
    try:
        size = path.stat().st_size
        if suffix not in SUFFIXES or not path.is_file():
            raise DataError(f"{name} is not a file that can be read. Give one of: {', '.join(SUFFIXES)}.")
        check_size(name, size)
        if suffix == ".parquet":
            from overrefusal.harness.items.files.parquet import read_parquet

            return read_parquet(name, path)
        if suffix == ".xlsx":
            from overrefusal.harness.items.files.workbooks import read_workbook

            return read_workbook(name, path, wanted)
        text = _decode(name, path.read_bytes(), encoding)
    except OSError as error:
        raise DataError(f"Cannot read {name}: {error.strerror}. Check the path.") from error
    if suffix == ".txt" and re.match(r'\s*(\[\s*)?\{\s*"', text):
        raise DataError(f"{name} looks like JSON, not a prompt a line. Rename it to end in .jsonl.")
    return TEXT_READERS[suffix](name, text, wanted)


def _decode(name: str, content: bytes, encoding: str | None) -> str:
    fix = "Save it as UTF-8, or name its encoding with --encoding."
    if not content.removeprefix(codecs.BOM_UTF8):
        return ""
    if encoding:
        try:
            text = content.decode(encoding)
        except LookupError as error:
            raise DataError(
                f"There is no encoding {encoding!r}. Give one such as utf-8 or cp1251."
            ) from error
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            raise DataError(f"{name}, line {line}: not {encoding} text. {fix}") from error
    else:
        from bs4.dammit import UnicodeDammit

        decoded = UnicodeDammit(content, user_encodings=["utf-8", WESTERN_EXCEL])
        text, used = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
        if decoded.contains_replacement_characters or not used.startswith(("utf", WESTERN_EXCEL)):
            raise DataError(f"{name} is not UTF-8, UTF-16 or Windows-1252 text. {fix}")
        if used == WESTERN_EXCEL:
            sample = shorten(next((line for line in text.splitlines() if not line.isascii()), ""))
            logger.warning(f"{name} is not UTF-8, so it was read as Windows-1252: {sample!r}. Garbled? {fix}")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{name}, line {line}: a NUL byte, so it is binary or in another encoding. {fix}")
    # Joining files leaves a byte-order mark at the start of a later line too.
    return re.sub("(?m)^\ufeff+", "", text) if "\ufeff" in text else text
