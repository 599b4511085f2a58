"""What a built folder holds."""

from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa

from overrefusal.manifest.frozen import ColumnType, Manifest

MANIFEST = "manifest.json"
CARD = "README.md"
DATA = "data"
STAGING_PREFIX = ".building-"

# Left by git, the Hub's client, file managers or a killed build. None affects what is loaded.
_BYSTANDERS = (".git", ".gitattributes", ".cache", ".DS_Store", "Thumbs.db")


def arrow_schema(columns: Mapping[str, ColumnType]) -> pa.Schema:
    types = {
        "string": pa.string(),
        "int64": pa.int64(),
        "list[string]": pa.list_(pa.string()),
        "messages": pa.list_(pa.struct({"role": pa.string(), "content": pa.string()})),
    }
    return pa.schema({column: types[kind] for column, kind in columns.items()})


def expected_files(manifest: Manifest) -> list[str]:
    return [CARD, MANIFEST, *(frozen.path(config, split) for config, split, frozen in manifest.each_split())]


def is_bystander(name: str) -> bool:
    return name in _BYSTANDERS or name.startswith(STAGING_PREFIX)


def files_in(directory: Path) -> list[str]:
    paths = (file.relative_to(directory) for file in directory.rglob("*") if not file.is_dir())
    return sorted(path.as_posix() for path in paths if not any(map(is_bystander, path.parts)))
