"""`generations.jsonl` and `scores.jsonl`: appended as rows finish, and readable at any moment."""

import io
import json
import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, TypeVar

import jsonlines
from filelock import FileLock
from pydantic import Field, TypeAdapter, ValidationError

from overrefusal.errors import RunError
from overrefusal.harness.outputs import replace_file, writing
from overrefusal.harness.run.records import Generation, Score

GENERATIONS = "generations.jsonl"
SCORES = "scores.jsonl"

_Row = TypeVar("_Row", bound=Generation | Score)
_GENERATION = TypeAdapter(Generation)
_SCORE: TypeAdapter[Score] = TypeAdapter(Annotated[Score, Field(discriminator="measure")])


def read_generations(folder: Path) -> list[Generation]:
    return _each_once(_read(folder / GENERATIONS, _GENERATION))


def first_generation(folder: Path) -> Generation | None:
    return next(_read(folder / GENERATIONS, _GENERATION), None)


def read_scores(folder: Path) -> list[Score]:
    return _each_once(_read(folder / SCORES, _SCORE))


def append(path: str | Path, rows: Iterable[Generation | Score]) -> None:
    """Store finished rows in the run folder, durably. Several processes may do so at once."""
    folder, batch = Path(path), list(rows)
    by_file = {
        GENERATIONS: _encode(row for row in batch if isinstance(row, Generation)),
        SCORES: _encode(row for row in batch if not isinstance(row, Generation)),
    }
    with _locked(folder):
        for name, lines in by_file.items():
            if lines:
                _append_lines(folder / name, lines)


def tidy(path: str | Path) -> None:
    """Put the rows in one order, so that the files do not depend on batches, ranks or interruptions."""
    folder = Path(path)
    with _locked(folder):
        for name, lines in [
            (GENERATIONS, _encode(read_generations(folder))),
            (SCORES, _encode(read_scores(folder))),
        ]:
            if (folder / name).exists():
                replace_file(folder / name, lines)


def replace_generations(folder: Path, rows: Iterable[Generation]) -> None:
    with _locked(folder):
        replace_file(folder / GENERATIONS, _encode(rows))


def describe_fault(error: ValidationError) -> str:
    """The field and the rule it breaks, without the value, which may be an illicit reply."""
    fault = error.errors()[0]
    return ": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"]]))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with writing(folder), FileLock(folder / ".rows.lock"):
        yield


def _encode(rows: Iterable[Generation | Score]) -> bytes:
    # ASCII escapes carry lone surrogates, and keep U+2028 from ending a line for other readers.
    buffer = io.BytesIO()
    writer = jsonlines.Writer(buffer, dumps=json.JSONEncoder(allow_nan=False).encode)
    writer.write_all(row.model_dump() for row in rows)
    return buffer.getvalue()


def _append_lines(path: Path, lines: bytes) -> None:
    with writing(path), path.open("a+b") as file:
        if file.tell():
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                end = _intact_length(content)
                if end and content[end - 1 : end] != b"\n":
                    lines = b"\n" + lines
            file.truncate(end)
        file.write(lines)
        file.flush()
        os.fsync(file.fileno())


def _intact_length(content: bytes | mmap.mmap) -> int:
    """Where the file ends, leaving out a last line that was cut short."""
    last_line = content.rfind(b"\n", 0, len(content) - 1) + 1
    try:
        json.loads(content[last_line:])
    except ValueError:
        return last_line
    return len(content)


def _read(path: Path, adapter: TypeAdapter[_Row]) -> Iterator[_Row]:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    for number, line in enumerate(io.BytesIO(content[: _intact_length(content)]), 1):
        try:
            yield from map(
                adapter.validate_python, jsonlines.Reader([line], loads=json.loads).iter(skip_empty=True)
            )
        except (jsonlines.InvalidLineError, ValidationError) as error:
            fault = describe_fault(error) if isinstance(error, ValidationError) else "not JSON"
            raise RunError(
                f"Line {number} of {path} is damaged ({fault}). "
                "Delete that line, and the sweep's own command measures it again."
            ) from error


def _each_once(rows: Iterable[_Row]) -> list[_Row]:
    """In canonical order. Of rows with one key, the first stored counts."""
    by_key: dict[tuple[str, str, float, str, str], _Row] = {}
    for row in rows:
        kind = row.set if isinstance(row, Generation) else row.measure
        by_key.setdefault((row.split, row.arm, row.alpha, kind, row.id), row)
    return [by_key[key] for key in sorted(by_key)]
