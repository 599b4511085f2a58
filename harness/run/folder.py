"""`run.json`, and the rules for who may write to a run folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import ValidationError

from overrefusal.errors import RunError
from overrefusal.harness.outputs import DRAFT_SUFFIX, replace_file, writing
from overrefusal.harness.run.records import FORMAT, RunRecord, Setup, Stored
from overrefusal.harness.run.rows import describe_fault, first_generation

RECORD = "run.json"
DIRECTION = "direction.safetensors"


def strict_json(model: Stored) -> bytes:
    return (json.dumps(model.model_dump(), indent=2, allow_nan=False) + "\n").encode()


def write_record(path: str | Path, record: RunRecord) -> None:
    replace_file(Path(path) / RECORD, strict_json(record))


def read_record(folder: Path) -> RunRecord:
    record = _stored_record(folder)
    # A rescore replaces the replies first. If it was killed before run.json followed, they know better.
    first = first_generation(folder)
    return record.judged_by(first.rescored_by) if first and first.rescored_by else record


@contextmanager
def open_for_writing(path: str | Path, setup: Setup) -> Iterator[None]:
    """Become the only writer of a new run, or of one that was begun with this setup."""
    folder = Path(path)
    _refuse_other_content(folder)
    with sole_writer(folder):
        if (folder / RECORD).exists():
            record = read_record(folder)
            stored = record.setup
            if "mmlu" in setup.data:  # It may have been out of reach the first time.
                stored = stored.model_copy(update={"data": {"mmlu": setup.data["mmlu"], **stored.data}})
            if differences := list(_differences(*(json.loads(strict_json(s)) for s in (stored, setup)))):
                raise RunError(
                    f"{folder} was measured with other settings: {'; '.join(differences)}. "
                    f"Give another --out, or resume with the same settings. It was made by: {record.command}"
                )
        yield


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """The system drops this lock when its process ends, so a kill leaves nothing to clean up."""
    lock = FileLock(folder / ".writer.lock", blocking=False)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise RunError(
                f"Another process is writing to {folder}. Wait for it to end, or use another folder."
            ) from None
    try:
        if (folder / RECORD).exists() and (record := read_record(folder)) != _stored_record(folder):
            write_record(folder, record)
        yield
    finally:
        lock.release()


def _stored_record(folder: Path) -> RunRecord:
    path = folder / RECORD
    try:
        fields = json.loads(path.read_bytes())
        if isinstance(fields, dict) and isinstance(found := fields.get("format"), int) and found > FORMAT:
            raise RunError(
                f"{path} has format {found}, and this version reads {FORMAT}. Upgrade overrefusal."
            )
        return RunRecord.model_validate(fields)
    except (FileNotFoundError, NotADirectoryError):
        raise RunError(
            f"{folder} is not a run: it has no {RECORD}. Give the folder that `overrefusal sweep` wrote."
        ) from None
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except ValueError as error:
        fault = describe_fault(error) if isinstance(error, ValidationError) else error
        raise RunError(f"{path} is damaged ({fault}). Restore it, or sweep into another folder.") from error


def _refuse_other_content(folder: Path) -> None:
    with writing(folder):
        if not folder.exists():
            return
        if not folder.is_dir():
            raise RunError(f"{folder} is a file. Give --out a folder.")
        names = {entry.name for entry in folder.iterdir() if not entry.name.startswith(".")}
    if RECORD not in names and (others := names - {RECORD + DRAFT_SUFFIX}):
        raise RunError(
            f"{folder} holds {min(others)} but no {RECORD}, so it is not a run. Give --out an empty folder."
        )


def _differences(before: Any, after: Any, name: str = "") -> Iterator[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from _differences(before.get(key), after.get(key), f"{name}.{key}" if name else key)
    elif before != after:
        old, new = ("unset" if value is None else repr(value) for value in (before, after))
        yield f"{name} was {old}, now {new}" if len(old + new) < 160 else f"{name} differs"
