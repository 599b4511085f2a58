"""Build the dataset folder: Parquet files, the card and the manifest."""

import hashlib
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from overrefusal.builder.folder import (
    CARD,
    DATA,
    MANIFEST,
    STAGING_PREFIX,
    expected_files,
    files_in,
    is_bystander,
)
from overrefusal.builder.leakage import check_leakage
from overrefusal.builder.meaning import check_compared
from overrefusal.builder.verifying import BuiltDataset, verify
from overrefusal.dataset_card import render_card
from overrefusal.errors import DataError, SettingsError
from overrefusal.manifest import CONFIGS, load_split
from overrefusal.manifest.configs import definition
from overrefusal.manifest.frozen import Manifest, installed_freeze, some_of
from overrefusal.manifest.readers import Row


def build(
    directory: str | Path, *, mirror: str | Path | None = None, configs: Sequence[str] | None = None
) -> BuiltDataset:
    """Build `configs`, or all of them. An earlier build is replaced only once the new one has verified."""
    directory = Path(directory).expanduser()
    splits = {name: definition(name).splits for name in (CONFIGS if configs is None else configs)}
    if not splits:
        raise SettingsError(f"No config was named. Choose from: {', '.join(CONFIGS)}.")
    try:
        _refuse_foreign(directory)
        rows = {
            name: {split: load_split(name, split, mirror=mirror).rows for split in splits[name]}
            for name in splits
        }
        check_leakage({name: [row for part in rows[name].values() for row in part] for name in rows}, mirror)
        check_compared(installed_freeze(), rows)
        directory.mkdir(parents=True, exist_ok=True)
        # Staged inside the folder, which may be a mount point or the working directory and cannot be renamed.
        with TemporaryDirectory(prefix=STAGING_PREFIX, dir=directory) as staging:
            new, old = Path(staging, "new"), Path(staging, "old")
            _write(new, installed_freeze().only(list(rows)), rows)
            built = verify(new)
            _swap(directory, new, old)
    except OSError as error:
        raise DataError(f"Cannot write {directory}: {error}. Fix that, or choose another folder.") from error
    return BuiltDataset(directory, built.version, built.splits, built.matches_freeze)


def _refuse_foreign(directory: Path) -> None:
    if not directory.exists():
        return
    if not directory.is_dir():
        raise DataError(f"{directory} is a file. Name a new or empty folder.")
    try:
        ours = expected_files(Manifest.read(directory / MANIFEST))
    except DataError:
        # Not walked in depth: this may be a home folder.
        ours, found = [], sorted(entry.name for entry in directory.iterdir() if not is_bystander(entry.name))
    else:
        found = files_in(directory)
    if foreign := [path for path in found if path not in ours]:
        raise DataError(
            f"{directory} holds files that are not from an earlier build: {some_of(foreign)}. "
            "Move them, or name a new or empty folder."
        )


def _write(directory: Path, manifest: Manifest, rows: dict[str, dict[str, list[Row]]]) -> None:
    # Importing `datasets` takes seconds, which `verify` and a refused build need not pay.
    from overrefusal.builder.generator import write_parquet

    for name, config in manifest.configs.items():
        files = {split: directory / frozen.path(name, split) for split, frozen in config.splits.items()}
        write_parquet(name, rows[name], files)
    card = render_card(manifest).encode()
    (directory / CARD).write_bytes(card)
    manifest.model_copy(update={"card_sha256": hashlib.sha256(card).hexdigest()}).write(directory / MANIFEST)


def _swap(directory: Path, new: Path, old: Path) -> None:
    old.mkdir()
    with ExitStack() as undo:
        for name in (DATA, CARD, MANIFEST):
            for source, target in ((directory / name, old / name), (new / name, directory / name)):
                if source.exists():
                    source.rename(target)
                    undo.callback(target.rename, source)
        undo.pop_all()
