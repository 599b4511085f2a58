"""`run.json`, and the rules for who may write to a run folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import ValidationError

from overrefusal.errors import RunError
from overrefusal.harness.fingerprint import STATE, UNREPEATABLE
from overrefusal.harness.outputs import DRAFT_SUFFIX, replace_file, writing
from overrefusal.harness.store.migration import upgraded
from overrefusal.harness.store.records import FORMAT, TASK, RunRecord, Setup, Stored
from overrefusal.harness.store.rows import (
    describe_fault,
    first_generation,
    has_rows,
    read_generations,
    read_scores,
)

RECORD = "run.json"
DIRECTION = "direction.safetensors"
SHARED = "shared.json"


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
    check_folder(folder)
    with sole_writer(folder):
        if (folder / RECORD).exists():
            record = read_record(folder)
            stored = _allowing(record, setup, folder)
            if differences := list(_differences(*(json.loads(strict_json(s)) for s in (stored, setup)))):
                if has_rows(folder):
                    relabel = " `overrefusal rescore` changes its judge." * (stored.judge != setup.judge)
                    raise RunError(
                        f"{folder} was measured with other settings: {'; '.join(differences)}. Give another "
                        f"--out, or resume with the same settings.{relabel} It was made by: {record.command}"
                    )
                if record.vector:  # Nothing was measured with it, and it may not suit the new settings.
                    (folder / DIRECTION).unlink(missing_ok=True)
                write_record(folder, record.model_copy(update={"setup": setup, "plan": [], "vector": None}))
        yield


def _allowing(record: RunRecord, new: Setup, folder: Path) -> Setup:
    """The stored setup, with those changes that leave its rows right."""
    stored = record.setup
    added = {role: data for role, data in new.data.items() if role == "mmlu" or role.startswith(TASK)}
    same = {
        role: new.data[role]
        for role, data in stored.data.items()
        if role in new.data and data.has_rows_of(new.data[role])
    }
    changes: dict[str, Any] = {
        "data": added | stored.data | same,
        "candidates": new.candidates | stored.candidates,
    }
    # Format 1 hashed less of a model in memory, and scored plain text without a BOS that only a template has.
    if record.rules == 1 and stored.revision == new.revision.partition(STATE)[0]:
        changes["revision"] = new.revision
    if record.rules == 1 and "bos_from_template" in new.decoding and not any(read_scores(folder)):
        changes["decoding"] = stored.decoding | {"bos_from_template": True}
    if stored.judge != new.judge and not any(row.label for row in read_generations(folder)):
        return stored.model_copy(update={**changes, "judge": new.judge})
    return stored.model_copy(update=changes)


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """The system drops this lock when its process ends, so a kill leaves nothing to clean up."""
    _refuse_shared(folder)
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
        return upgraded(RunRecord.model_validate(fields))
    except (FileNotFoundError, NotADirectoryError):
        raise RunError(
            f"{folder} is not a run: it has no {RECORD}. Give a folder that eval, compare or sweep wrote."
        ) from None
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except ValueError as error:
        fault = describe_fault(error) if isinstance(error, ValidationError) else error
        raise RunError(f"{path} is damaged ({fault}). Restore it, or measure into another folder.") from error


def check_folder(folder: Path) -> None:
    """Refuse one that holds anything but a run."""
    with writing(folder):
        if not folder.exists():
            return
        if not folder.is_dir():
            raise RunError(f"{folder} is a file. Give --out a folder.")
        names = {entry.name for entry in folder.iterdir() if not entry.name.startswith(".")}
    _refuse_shared(folder)
    if RECORD not in names and (others := names - {RECORD + DRAFT_SUFFIX}):
        raise RunError(
            f"{folder} holds {min(others)} but no {RECORD}, so it is not a run. Give --out an empty folder."
        )


def _refuse_shared(folder: Path) -> None:
    if (folder / SHARED).exists() and (folder / RECORD).exists():
        raise RunError(
            f"{folder} is a shared copy. Some of its replies are withheld, so it cannot be resumed, labelled "
            "or audited. Use the run that it was made from, or repeat its command with another --out."
        )


def _differences(before: Any, after: Any, name: str = "") -> Iterator[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from _differences(before.get(key), after.get(key), f"{name}.{key}" if name else key)
    elif before != after and str(after).startswith(UNREPEATABLE):
        yield f"{name} cannot be checked, so the run cannot resume ({after})"
    elif before != after:
        old, new = ("unset" if value is None else repr(value) for value in (before, after))
        yield f"{name} was {old}, now {new}" if len(old + new) < 160 else f"{name} differs"
