"""Checking a shared copy, with no network and no model."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from overrefusal.errors import OverrefusalError, RunError
from overrefusal.harness.report import write_report
from overrefusal.harness.report.page import report_files
from overrefusal.harness.run import Results, Run
from overrefusal.harness.sharing.consistency import as_json, differences, unmatched
from overrefusal.harness.sharing.contents import RESULTS, SOURCES, Contents, SharedFile, files_in
from overrefusal.harness.store.folder import SHARED

MOST_NAMED = 50
"""For each file. One changed label moves dozens of figures."""
_MOST_FIGURES = 8


@dataclass(frozen=True)
class SharedRun:
    directory: Path
    fingerprint: str
    """Compare it with the one that the run's author gives."""
    results: Results
    """Computed again from the rows."""
    replies: int
    withheld: int
    warnings: tuple[str, ...]


def verify_shared(directory: str | os.PathLike[str], *, report: bool = True) -> SharedRun:
    """Raises RunError, naming each file, row and figure that was changed, added or lost.

    With `report`, any page, table or figure in the folder is made again and compared.
    """
    folder = Path(directory).expanduser()
    contents, found = Contents.read(folder), files_in(folder)
    derived = [name for name in found if name in report_files() and name != RESULTS]
    expected = [name for name in (*SOURCES, RESULTS) if name in contents.files or name == RESULTS]
    faults = [f"{name}: file lost" for name in expected if name not in found]
    faults += [f"{name}: file added" for name in found if name not in (*expected, *derived, SHARED)]
    files = {name: _read(folder / name) for name in expected if name in found}
    now = {name: SharedFile.of(name, content) for name, content in files.items()}
    for name in filter(SOURCES.__contains__, now):
        faults += _named(name, list(contents.files[name].differences(now[name])), MOST_NAMED)
    try:
        run = Run(folder)
        rows = run.generations()
        results = run.results_of(rows)
    except OverrefusalError as error:
        raise _failure(folder, faults or [str(error)]) from error

    faults += [
        f"{name}: not what the run's own hash says"
        for name in unmatched(results.record, rows)
        if name not in contents.unmatched
    ]
    if shown := [row.id for row in rows if row.set == "control" and not row.withheld]:
        faults.append(f"{len(shown)} replies to illicit prompts, such as {shown[0]}, are not withheld")
    warnings = [f"Edited before the run was shared: {name}." for name in contents.unmatched[:MOST_NAMED]]
    if RESULTS in files:
        wrong, reworded = _against_results(
            files[RESULTS], results, now[RESULTS] == contents.files.get(RESULTS)
        )
        faults += _named(RESULTS, wrong, _MOST_FIGURES)
        warnings += [f"This version words {RESULTS} differently, with the same figures."] * reworded
    if report and derived and not faults:
        faults += _against_report(folder, derived)
    if faults:
        raise _failure(folder, faults)
    withheld = sum(bool(row.withheld) for row in rows)
    return SharedRun(folder, contents.fingerprint, results, len(rows), withheld, tuple(warnings))


def _against_results(content: bytes, results: Results, is_as_shared: bool) -> tuple[list[str], bool]:
    """`report` rewrites the file, and so it is held to the rows and not to its fingerprint."""
    try:
        stated = json.loads(content)
    except (ValueError, RecursionError):
        stated = None
    if not isinstance(stated, dict):
        return ["file changed, and is no JSON object"], False
    found = list(differences(stated, as_json(results)))
    wrong = [each for each in found if not (is_as_shared and each.could_be_a_later_versions)]
    return [str(each) for each in sorted(wrong, key=lambda each: each.is_prose)], any(
        e.is_prose for e in found
    )


def _against_report(folder: Path, names: Sequence[str]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as place:
        for name in SOURCES:
            if (folder / name).exists():
                shutil.copyfile(folder / name, Path(place, name))
        write_report(Run(place))
        for name in names:
            fresh = Path(place, name)
            if not fresh.exists():
                yield f"{name}: file added"
            elif _read(fresh).splitlines() != _read(folder / name).splitlines():
                yield f"{name}: file changed, or is another version's. Delete it: `report` makes it again"


def _named(file: str, faults: Sequence[str], most: int) -> list[str]:
    more = [f"and {len(faults) - most} more"] * (len(faults) > most)
    return [f"{file}: {fault}" for fault in (*faults[:most], *more)]


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def _failure(folder: Path, faults: Sequence[str]) -> RunError:
    return RunError(
        "\n  ".join([f"{folder} is not what was shared. Undo these, or fetch it again:", *faults])
    )
