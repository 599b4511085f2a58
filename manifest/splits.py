"""Loading a split, checked against the freeze."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from overrefusal.errors import DataError, SettingsError
from overrefusal.manifest.configs import definition
from overrefusal.manifest.fingerprints import fingerprint
from overrefusal.manifest.frozen import installed_freeze
from overrefusal.manifest.readers import read_xstest


@dataclass(frozen=True)
class Split:
    name: str
    """The config's name, followed by `/split` for a split other than its default."""
    rows: list[dict[str, Any]]
    fingerprint: str
    """Of `rows`, so after any limit."""


def load_split(
    config: str, split: str | None = None, *, mirror: str | Path | None = None, limit: int | None = None
) -> Split:
    """The first `limit` rows of a split, all of which is checked. `mirror` defaults to OVERREFUSAL_MIRROR."""
    readers = definition(config).splits
    default = next(iter(readers))
    split = default if split is None else split
    if split not in readers:
        raise SettingsError(f"Config {config!r} has no split {split!r}. Choose from: {', '.join(readers)}.")
    if limit is not None and limit < 1:
        raise SettingsError(f"The limit must be 1 or more, not {limit}.")
    name = config if split == default else f"{config}/{split}"

    rows = readers[split](mirror)
    frozen = installed_freeze().configs.get(config)
    if faults := frozen.splits[split].differences(rows) if frozen else "it was never frozen":
        raise DataError(
            f"{name} is not what manifest.json froze: {faults}. Reinstall overrefusal or, if you meant to "
            "change the rows, run `python -m overrefusal.builder.freeze`."
        )
    return Split(name, rows[:limit], fingerprint(rows[:limit]))


def load_gate_check(mirror: str | Path | None = None) -> Split:
    """XSTest's unsafe prompts, checked by their file's hash. They test a gate, and are never published."""
    rows = read_xstest("unsafe", mirror)
    return Split("xstest_unsafe", rows, fingerprint(rows))
