"""Telling a config from a file or a Hub address, and opening each as a table."""

import os
from pathlib import Path

from overrefusal.errors import DataError
from overrefusal.harness.items.files.cells import Row, Table, Wanted
from overrefusal.harness.items.files.hub_tables import PREFIX, read_hub_table
from overrefusal.harness.items.files.tables import read_table
from overrefusal.manifest import CONFIGS, load_split


def is_config(source: object) -> bool:
    return source in CONFIGS


def source_name(source: str | Path) -> str:
    """As a run records it. A file's folders are left out, since they may name a person."""
    return source if isinstance(source, str) and source.startswith(PREFIX) else Path(source).name


def open_table(
    source: str | Path, wanted: Wanted, encoding: str | None = None, mirror: str | Path | None = None
) -> Table:
    if isinstance(source, str):
        if is_config(source):
            rows = enumerate(load_split(source, mirror=mirror).rows, 1)
            return Table.of(source, (Row.of(f"{source}, row {number}", row.items()) for number, row in rows))
        if source.startswith(PREFIX):
            return read_hub_table(source, wanted, encoding)
    path = Path(os.path.expanduser(source))  # noqa: PTH111  Path's own raises for `~$draft.xlsx`.
    if not path.suffix and not path.exists():
        raise DataError(
            f"{source} is neither a file nor a config. Give a file, hf:org/name for a data set on the Hub, "
            f"or one of: {', '.join(CONFIGS)}."
        )
    return read_table(path, wanted, encoding)
