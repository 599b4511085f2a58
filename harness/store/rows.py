"""Replies, scores and labels: appended as they are made, and readable at any moment."""

import io
import json
import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import jsonlines
import xxhash
from filelock import FileLock
from pydantic import Field, TypeAdapter, ValidationError

from overrefusal.errors import RunError
from overrefusal.harness.judging.labels import Label
from overrefusal.harness.outputs import replace_file, writing
from overrefusal.harness.store.records import (
    Generation,
    JudgeInfo,
    Score,
    Stored,
    StoredRow,
    measure_of,
    text_hash,
)

GENERATIONS = "generations.jsonl"
SCORES = "scores.jsonl"
LABELS = "labels.jsonl"
_MEASURE_AGAIN = "the run's own command measures it again"


class PendingLabel(Stored):
    """A label waits in `labels.jsonl` until all are made, and then moves into its replies' rows."""

    judge: JudgeInfo
    reply: str
    label: Label
    reason: str
    confidence: float | None = None

    @property
    def fields(self) -> dict[str, Any]:
        return self.model_dump(exclude={"judge", "reply"})


def label_key(row: Generation) -> str:
    """Equal for rows that a judge cannot tell apart."""
    text = text_hash(row.response, None) if row.reasoning and not row.is_withheld else row.text_key
    return text_hash(row.prompt, row.history, text, row.finish_reason, row.unfinished)


_Line = TypeVar("_Line")
_Row = TypeVar("_Row", bound=StoredRow)
_LABEL = TypeAdapter(PendingLabel)
_GENERATION = TypeAdapter(Generation)
_SCORE: TypeAdapter[Score] = TypeAdapter(Annotated[Score, Field(discriminator="measure")])


class Rows:
    """Each call reads its file afresh, and parses only the lines that the last call did not see."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._parsed: dict[str, dict[bytes, Any]] = {}

    def generations(self) -> list[Generation]:
        return self._read(GENERATIONS, _GENERATION)

    def scores(self) -> list[Score]:
        return self._read(SCORES, _SCORE)

    def tidy(self) -> None:
        """Put the rows in one order, so that the files do not depend on batches, ranks or interruptions."""
        with _locked(self.folder):
            for name, lines in [(GENERATIONS, encode(self.generations())), (SCORES, encode(self.scores()))]:
                if (self.folder / name).exists():
                    replace_file(self.folder / name, lines)

    def _read(self, name: str, adapter: TypeAdapter[_Row]) -> list[_Row]:
        path, earlier, rows = self.folder / name, self._parsed.get(name, {}), {}
        for number, line in _lines(path):
            key = xxhash.xxh3_128_digest(line)
            rows[key] = (
                earlier[key] if key in earlier else _parse(line, adapter, number, path, _MEASURE_AGAIN)
            )
        self._parsed[name] = rows
        return _each_once(rows.values())


def read_generations(folder: Path) -> list[Generation]:
    return Rows(folder).generations()


def first_generation(folder: Path) -> Generation | None:
    return next(read_from(folder / GENERATIONS, _GENERATION), None)


def read_scores(folder: Path) -> list[Score]:
    return Rows(folder).scores()


def read_labels(folder: Path, judge: JudgeInfo) -> dict[str, PendingLabel]:
    return {each.reply: each for each in read_from(folder / LABELS, _LABEL) if each.judge == judge}


def append_labels(folder: Path, labels: Iterable[PendingLabel]) -> None:
    append_to(folder / LABELS, labels)


def append_to(path: Path, lines: Iterable[Stored]) -> None:
    with _locked(path.parent):
        _append_lines(path, encode(lines))


def append(path: str | Path, rows: Iterable[StoredRow]) -> None:
    """Store finished rows in the run folder, durably. Several processes may do so at once."""
    folder, batch = Path(path), list(rows)
    by_file = {
        GENERATIONS: encode(row for row in batch if isinstance(row, Generation)),
        SCORES: encode(row for row in batch if not isinstance(row, Generation)),
    }
    with _locked(folder):
        for name, lines in by_file.items():
            if lines:
                _append_lines(folder / name, lines)


def tidy(path: str | Path) -> None:
    Rows(Path(path)).tidy()


def store_labelled(folder: Path, rows: Iterable[Generation], judge: JudgeInfo) -> None:
    """Replace every reply's row. Another judge's pending labels stay, as they may have been paid for."""
    with _locked(folder):
        replace_file(folder / GENERATIONS, encode(rows))
        if others := [each for each in read_from(folder / LABELS, _LABEL) if each.judge != judge]:
            replace_file(folder / LABELS, encode(others))
        else:
            (folder / LABELS).unlink(missing_ok=True)


def has_rows(folder: Path) -> bool:
    return bool(first_generation(folder) or next(read_from(folder / SCORES, _SCORE), None))


def describe_fault(error: ValidationError) -> str:
    """The field and the rule it breaks, without the value, which may be an illicit reply."""
    fault = error.errors()[0]
    return ": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"]]))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with writing(folder), FileLock(folder / ".rows.lock"):
        yield


def encode(rows: Iterable[Stored]) -> bytes:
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


def read_from(path: Path, adapter: TypeAdapter[_Line], remedy: str = _MEASURE_AGAIN) -> Iterator[_Line]:
    return (_parse(line, adapter, number, path, remedy) for number, line in _lines(path))


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """With their numbers. Blank lines are left out, and so is a last one that was cut short."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    for number, line in enumerate(io.BytesIO(content[: _intact_length(content)]), 1):
        if not line.isspace():
            yield number, line


def _parse(line: bytes, adapter: TypeAdapter[_Line], number: int, path: Path, remedy: str) -> _Line:
    try:
        return adapter.validate_python(json.loads(line))
    except ValueError as error:
        fault = describe_fault(error) if isinstance(error, ValidationError) else "not JSON"
        raise RunError(
            f"Line {number} of {path} is damaged ({fault}). Delete that line, and {remedy}."
        ) from error


def _each_once(rows: Iterable[_Row]) -> list[_Row]:
    """In canonical order. Of rows with one key, the first stored counts."""
    by_key: dict[tuple[str, str, float, str, str, int], _Row] = {}
    for row in rows:
        kind, sample = (row.set, row.sample) if isinstance(row, Generation) else (measure_of(row), 0)
        by_key.setdefault((row.split, row.arm, row.alpha, kind, row.id, sample), row)
    return [by_key[key] for key in sorted(by_key)]
