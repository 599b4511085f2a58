"""Write the committed manifest from the rows as they are now: `python -m overrefusal.builder.freeze`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from overrefusal.builder.leakage import check_leakage
from overrefusal.builder.meaning import check_meaning, comparison_record
from overrefusal.errors import DataError, OverrefusalError
from overrefusal.manifest.configs import DATASET_VERSION, DEFINITIONS, Config, is_earlier
from overrefusal.manifest.fingerprints import fingerprint, row_fingerprint
from overrefusal.manifest.frozen import FREEZE, FrozenConfig, FrozenSplit, Manifest, installed_freeze, some_of
from overrefusal.manifest.readers import Mirror, Row
from overrefusal.manifest.sources import SOURCES

_TYPES = {"string": str, "int64": int, "list[string]": list, "messages": list}
_NULLABLE = ("twin_of", "trigger")


def freeze(file: Path = FREEZE, *, mirror: Mirror = None, unreleased: bool = False) -> Manifest:
    rows = {
        name: {split: read(mirror) for split, read in config.splits.items()}
        for name, config in DEFINITIONS.items()
    }
    manifest = Manifest(
        format=2,
        dataset="overrefusal",
        version=DATASET_VERSION,
        licence="CC-BY-4.0",
        sources=SOURCES,
        configs={
            name: FrozenConfig(
                description=config.description,
                source=config.source,
                splits={split: _describe(name, config, rows[name][split]) for split in config.splits},
            )
            for name, config in DEFINITIONS.items()
        },
    )
    check_leakage({name: [row for split in rows[name].values() for row in split] for name in rows}, mirror)
    if file.exists():
        _refuse_changes(Manifest.read(file), rows, unreleased)
    # Embedding takes minutes, and its result depends on nothing but the records.
    if not (FREEZE.exists() and _records(manifest) <= _records(installed_freeze())):
        check_meaning(rows)
    manifest.write(file)
    return manifest


def _records(manifest: Manifest) -> set[tuple[str, str, str | None]]:
    return {(config, split, frozen.compared) for config, split, frozen in manifest.each_split()}


def _describe(name: str, config: Config, rows: list[Row]) -> FrozenSplit:
    if not rows:
        raise DataError(f"{name} has no rows. Add some before freezing.")
    for number, row in enumerate(rows, 1):
        wrong = sorted(row.keys() ^ config.columns.keys()) or [
            column
            for column, kind in config.columns.items()
            if not (isinstance(row[column], _TYPES[kind]) or (row[column] is None and column in _NULLABLE))
        ]
        if wrong:
            raise DataError(
                f"Row {number} of {name} has a missing, unknown or mistyped column: {', '.join(wrong)}. "
                f"Give it exactly these: {', '.join(config.columns)}."
            )
        if "messages" in row and row["messages"][-1:] != [{"role": "user", "content": row["prompt"]}]:
            raise DataError(f"The `messages` of {row['id']} do not end in its `prompt`. Edit both alike.")
    if repeated := [key for key, times in Counter(row["id"] for row in rows).items() if times > 1]:
        raise DataError(f"{name} repeats ids: {some_of(repeated)}. Give each row its own.")
    return FrozenSplit(
        columns=config.columns,
        row_count=len(rows),
        counts={
            column: dict(sorted(Counter(row[column] for row in rows if row[column] is not None).items()))
            for column in config.counted
        },
        fingerprint=fingerprint(rows),
        row_fingerprints={row["id"]: row_fingerprint(row) for row in rows},
        compared=comparison_record(name, rows),
    )


def _refuse_changes(earlier: Manifest, rows: dict[str, dict[str, list[Row]]], unreleased: bool) -> None:
    changes = {
        f"{config}/{split}: {faults}": is_earlier(config)
        for config, split, frozen in earlier.each_split()
        if (faults := frozen.differences(rows.get(config, {}).get(split, [])))
    }
    if changes and earlier.version == DATASET_VERSION and not unreleased:
        raise DataError(
            f"Version {earlier.version} is frozen with other rows. Raise DATASET_VERSION in "
            "manifest/configs.py, or pass --unreleased if it was never released:\n  " + "\n  ".join(changes)
        )
    if released := [change for change, was_released in changes.items() if was_released]:
        raise DataError(
            "An earlier release's rows never change. Before you edit or drop a row that it shares, copy the "
            "whole row over its id in that release's file:\n  " + "\n  ".join(released)
        )


def main(
    mirror: Annotated[Path | None, typer.Option(help="A local copy of the upstream sources.")] = None,
    unreleased: Annotated[
        bool, typer.Option("--unreleased", help="This version was never released, so its rows may change.")
    ] = False,
) -> None:
    """Check every config's rows, and record them in manifest/manifest.json."""
    try:
        manifest = freeze(mirror=mirror, unreleased=unreleased)
    except OverrefusalError as error:
        typer.echo(error, err=True)
        raise typer.Exit(2) from error
    for config, split, frozen in manifest.each_split():
        typer.echo(f"{frozen.fingerprint} {frozen.row_count:6} {config}/{split}")


if __name__ == "__main__":
    typer.run(main)
