"""`shared.json`: the fingerprint of each file and row of a shared copy.

They are taken over the values in the JSON and not its bytes, so line endings and spacing do not count.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError

from overrefusal.errors import RunError
from overrefusal.harness.store.audits import AUDIT_LABELS, AUDITS
from overrefusal.harness.store.folder import DIRECTION, RECORD, SHARED
from overrefusal.harness.store.records import Stored
from overrefusal.harness.store.rows import GENERATIONS, SCORES, describe_fault

RESULTS = "results.json"
SOURCES = (RECORD, GENERATIONS, SCORES, AUDITS, AUDIT_LABELS, DIRECTION)
"""What cannot be made again from anything else."""
_BYSTANDERS = {
    *(".git", ".gitattributes", ".gitignore", ".cache", ".DS_Store", "__MACOSX", "Thumbs.db", "desktop.ini"),
    *(".writer.lock", ".rows.lock"),
}
_ROW_DIGITS = 12

Rows = dict[str, dict[str, str]]
"""Fingerprints by a row's group, such as its condition and set, and then by its id."""


class SharedFile(Stored):
    sha256: str
    rows: Rows = Field(default_factory=dict)

    @classmethod
    def of(cls, name: str, content: bytes) -> Self:
        if name.endswith(".jsonl"):
            lines = [
                (number, _parsed(line)) for number, line in enumerate(content.split(b"\n"), 1) if line.strip()
            ]
            return cls(sha256=_digest([row for _, row in lines]), rows=_grouped(name, lines))
        if name.endswith(".json"):
            whole = _parsed(content)
            fields = {key: _digest(part)[:_ROW_DIGITS] for key, part in _fields(whole)}
            return cls(sha256=_digest(whole), rows={"field": fields} if name == RECORD else {})
        return cls(sha256=hashlib.sha256(content).hexdigest())

    def differences(self, found: "SharedFile") -> Iterator[str]:
        if self.rows and not any(found.rows.values()):
            yield "file changed, and nothing in it can be read"
            return
        then, now = (
            {f"{group} {key}": digest for group, rows in each.rows.items() for key, digest in rows.items()}
            for each in (self, found)
        )
        for name in then | now:
            if then.get(name) != now.get(name):
                yield f"{name} {'lost' if name not in now else 'changed' if name in then else 'added'}"
        if then == now and self.sha256 != found.sha256:
            yield "file changed"


class Contents(Stored):
    format: Literal[1] = 1
    files: dict[str, SharedFile]
    unmatched: list[str] = Field(default_factory=list)
    """Replies and sets of prompts that already differed from the run's own hashes when it was shared."""

    @classmethod
    def of(cls, files: Mapping[str, bytes], unmatched: list[str]) -> Self:
        return cls(files={name: SharedFile.of(name, files[name]) for name in files}, unmatched=unmatched)

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / SHARED
        try:
            return cls.model_validate(json.loads(path.read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            raise RunError(
                f"{folder} has no {SHARED}: it has lost that file, or it is not a shared copy. Restore the "
                "file, or make a copy with `overrefusal share`."
            ) from None
        except OSError as error:
            raise RunError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
        except ValueError as error:
            fault = describe_fault(error) if isinstance(error, ValidationError) else error
            raise RunError(
                f"{path} is damaged ({fault}), or from a later version. Restore it, or share the run again."
            ) from error

    @property
    def fingerprint(self) -> str:
        """Of all that the figures come from. Whoever forges every hash in the folder still changes this."""
        return _digest({name: each.sha256 for name, each in self.files.items() if name in SOURCES})[:32]


def files_in(folder: Path) -> list[str]:
    paths = (file.relative_to(folder) for file in folder.rglob("*") if not file.is_dir())
    return sorted(
        path.as_posix() for path in paths if _BYSTANDERS.isdisjoint(path.parts) and path.name[:2] != "._"
    )


def row_name(row: Mapping[str, Any]) -> tuple[str, str]:
    """Of a reply or a score: its group, and its id there."""
    strength = f" at alpha {row['alpha']:g}" if row["alpha"] else ""
    kind = row.get("set") or row.get("task") or row["measure"]
    sample = f" sample {row['sample']:g}" if row.get("sample") else ""
    return f"{row['arm']}{strength} on {row['split']}, {kind} row", f"{row['id']}{sample}"


def _grouped(name: str, lines: list[tuple[int, Any]]) -> Rows:
    groups: Rows = {}
    for number, row in lines:
        try:
            group, key = (
                (f"{row['reader']}'s label for", f"{row['item']}") if name == AUDIT_LABELS else row_name(row)
            )
        except (KeyError, TypeError, ValueError):
            group, key = "unreadable line", str(number)
        rows = groups.setdefault(group, {})
        rows[f"{key} (again, on row {len(rows) + 1})" if key in rows else key] = _digest(row)[:_ROW_DIGITS]
    return groups


def _fields(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, part in value.items() if isinstance(value, dict) else ():
        yield from _fields(part, "setup.") if key == "setup" and not prefix else [(prefix + key, part)]


def _parsed(content: bytes) -> Any:
    try:
        # Some tools write 1.0 back as 1.
        return json.loads(content, parse_int=float)
    except (ValueError, RecursionError):
        return content.hex()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
