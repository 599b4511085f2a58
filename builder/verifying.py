"""Check a built folder against its own manifest, with no network."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from overrefusal.builder.folder import CARD, MANIFEST, arrow_schema, expected_files, files_in
from overrefusal.errors import DataError
from overrefusal.manifest.frozen import FrozenSplit, Manifest, installed_freeze, some_of


@dataclass(frozen=True)
class SplitSummary:
    config: str
    split: str
    rows: int
    fingerprint: str


@dataclass(frozen=True)
class BuiltDataset:
    directory: Path
    version: str
    splits: tuple[SplitSummary, ...]
    matches_freeze: bool
    """Whether every split in the folder holds the rows that the installed release froze."""


def verify(directory: str | Path) -> BuiltDataset:
    """Raises DataError, naming each file or row that was changed, added or lost."""
    directory = Path(directory).expanduser()
    manifest = Manifest.read(directory / MANIFEST)
    expected, found = expected_files(manifest), files_in(directory)
    faults = [f"{path}: file lost" for path in expected if path not in found]
    faults += [f"{path}: file added" for path in found if path not in expected]
    if CARD in found and hashlib.sha256((directory / CARD).read_bytes()).hexdigest() != manifest.card_sha256:
        faults.append(f"{CARD}: file changed")
    for config, split, frozen in manifest.each_split():
        path = frozen.path(config, split)
        if path in found and (fault := _fault(directory / path, frozen)):
            faults.append(f"{path}: {fault}")
    if faults:
        listed = some_of(faults, "\n  ")
        raise DataError(f"{directory} differs from its manifest. Undo these, or build it again:\n  {listed}")
    splits = _summaries(manifest)
    return BuiltDataset(directory, manifest.version, splits, {*splits} <= {*_summaries(installed_freeze())})


def _summaries(manifest: Manifest) -> tuple[SplitSummary, ...]:
    return tuple(
        SplitSummary(config, split, frozen.row_count, frozen.fingerprint)
        for config, split, frozen in manifest.each_split()
    )


def _fault(file: Path, frozen: FrozenSplit) -> str | None:
    try:
        with pq.ParquetFile(file) as parquet:
            table = parquet.read()
        if not table.schema.equals(arrow_schema(frozen.columns)):
            return "columns changed, to " + ", ".join(
                f"{field.name} ({field.type})" for field in table.schema
            )
        return frozen.differences(table.to_pylist())
    except (OSError, UnicodeError, pa.ArrowException) as error:
        return f"not readable as Parquet ({error})"
