"""The format of `manifest.json`, and the committed copy that is the freeze."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StringConstraints, ValidationError

from overrefusal.errors import DataError
from overrefusal.manifest.fingerprints import fingerprint, row_fingerprint
from overrefusal.manifest.sources import Source

FREEZE = Path(__file__).with_name("manifest.json")

ColumnType = Literal["string", "int64", "list[string]", "messages"]
# Names of configs and splits become paths.
Name = Annotated[str, StringConstraints(pattern=r"^\w+(@\d+)?$")]

_NAMED_AT_MOST = 10


def some_of(names: Sequence[str], separator: str = ", ") -> str:
    more = len(names) - _NAMED_AT_MOST
    return separator.join(names[:_NAMED_AT_MOST]) + (f"{separator}and {more} more" if more > 0 else "")


class FrozenSplit(BaseModel, frozen=True):
    columns: dict[str, ColumnType]
    row_count: int
    counts: dict[str, dict[str, int]]
    """By column, how many rows have each value."""
    fingerprint: str = Field(pattern="^[0-9a-f]{32}$")
    row_fingerprints: dict[str, str]
    """By id."""
    compared: str | None = None
    """Identifies the texts that the freeze compared by meaning with other splits, and how."""

    def path(self, config: str, split: str) -> str:
        """Where a built folder keeps this split.

        `load_dataset` keys its cache on the card's front matter, so new rows need a new file name.
        """
        # In the Hub's paths, `@` introduces a revision.
        return f"data/{config.replace('@', '-v')}/{split}-{self.fingerprint[:12]}.parquet"

    def differences(self, rows: Sequence[Mapping[str, Any]]) -> str | None:
        """Says which of `rows` are not what was frozen, if any."""
        if len(rows) == self.row_count and fingerprint(rows) == self.fingerprint:
            return None
        return self._row_differences(rows) or "the rows are in another order, or the manifest was edited"

    def _row_differences(self, rows: Sequence[Mapping[str, Any]]) -> str | None:
        frozen = self.row_fingerprints
        found = {str(row.get("id")): row_fingerprint(row) for row in rows}
        seen = Counter(str(row.get("id")) for row in rows)
        faults = {
            "changed": [name for name in found if name in frozen and found[name] != frozen[name]],
            "added": [name for name in found if name not in frozen],
            "lost": [name for name in frozen if name not in found],
            "repeated": [name for name, times in seen.items() if times > 1],
        }
        return "; ".join(f"rows {fault}: {some_of(ids)}" for fault, ids in faults.items() if ids) or None


class FrozenConfig(BaseModel, frozen=True):
    description: str
    source: str | None
    """A key of the manifest's `sources`, or None for the project's own rows."""
    splits: dict[Name, FrozenSplit] = Field(min_length=1)


class Manifest(BaseModel, frozen=True):
    format: Literal[1, 2]
    """Format 2 adds `messages` columns, and configs named `NAME@1`."""
    dataset: Literal["overrefusal"]
    version: str
    licence: str
    """Of the project's own rows."""
    card_sha256: str | None = None
    """Only in a built folder. The card's front matter decides what `load_dataset` returns."""
    sources: dict[str, Source]
    configs: dict[Name, FrozenConfig] = Field(min_length=1)
    """The first is the default."""

    def only(self, names: Sequence[str]) -> "Manifest":
        """These configs, in the manifest's order, and the sources they come from."""
        configs = {name: config for name, config in self.configs.items() if name in names}
        used = {config.source for config in configs.values()}
        sources = {name: source for name, source in self.sources.items() if name in used}
        return self.model_copy(update={"configs": configs, "sources": sources})

    def each_split(self) -> list[tuple[str, str, FrozenSplit]]:
        return [
            (name, split, frozen)
            for name, config in self.configs.items()
            for split, frozen in config.splits.items()
        ]

    def write(self, file: Path) -> None:
        file.write_bytes(self.model_dump_json(indent=1).encode() + b"\n")

    @classmethod
    def read(cls, file: Path) -> "Manifest":
        try:
            return cls.model_validate_json(file.read_bytes())
        except OSError as error:
            raise DataError(
                f"Cannot read {file}: {error.strerror}. Name a folder made by `overrefusal build`."
            ) from error
        except ValidationError as error:
            first = error.errors()[0]
            if first["loc"] == ("format",) and isinstance(first["input"], int):
                raise DataError(
                    f"{file} has format {first['input']}. Upgrade overrefusal to read it."
                ) from error
            place = ".".join(map(str, first["loc"])) or "the file"
            raise DataError(
                f"{file} is not an overrefusal manifest ({place}: {first['msg']}). "
                "Restore it, or build into an empty folder."
            ) from error


@cache
def installed_freeze() -> Manifest:
    return Manifest.read(FREEZE)
