"""`leaderboard`: from runs' folders to one page, with its tables and plots."""

import base64
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import indent

from overrefusal.errors import RunError, SettingsError
from overrefusal.harness.comparison.results import Results
from overrefusal.harness.leaderboard import tables
from overrefusal.harness.leaderboard.boards import Board, boards_of
from overrefusal.harness.leaderboard.entries import Entrant
from overrefusal.harness.report import ownership
from overrefusal.harness.report.rendering import downloads, render
from overrefusal.harness.report.tables import as_csv
from overrefusal.harness.report.text import for_markdown, for_spreadsheet_cell, plain
from overrefusal.harness.run import Run
from overrefusal.harness.sharing.public import PublicRun
from overrefusal.harness.sharing.verifying import verify_shared
from overrefusal.harness.store.folder import RECORD, SHARED

PAGE, SHEET, MARKDOWN = "index.html", "leaderboard.csv", "leaderboard.md"

RunPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Leaderboard:
    boards: Sequence[Board]
    """Those of changes first, and larger ones first. Each has `markdown()` and `plot()`."""
    entrants: Sequence[Entrant]
    left_out: Mapping[str, str]
    """Why, by the run's name."""

    def csv(self) -> str:
        records = [
            {"board": number, **tables.flat(board, standing, self.entrants)}
            for number, board in enumerate(self.boards, 1)
            for standing in board.standings
        ]
        return ownership.sealed(as_csv(records, for_spreadsheet_cell).encode()).decode()

    def markdown(self) -> str:
        """Every board, with its commands, and links to the plots that `write` puts beside it."""
        parts = []
        for number, board in enumerate(self.boards, 1):
            parts += [f"## {for_markdown(board.title)}", board.markdown().rstrip()]
            parts += [f"![Benign answers against illicit help]({_plot(number)})"] * board.has_plot
            parts.append("To repeat each row:")
            # Indented, since a command may hold any fence.
            parts += [
                indent(plain("\n".join([f"# {letter}", *entry.commands(self.entrants)])), "    ")
                for entry, letter in board.letters.items()
            ]
        parts += ["## Left out"] * bool(self.left_out)
        parts += [for_markdown(f"{name}: {why}") for name, why in self.left_out.items()]
        return "\n\n".join(parts) + "\n"

    def write(self, out: RunPath) -> Path:
        """Write the page, the tables and the plots into the folder `out`, and return the page's path."""
        folder = _checked(out)
        plots = {number: board.plot() for number, board in enumerate(self.boards, 1) if board.has_plot}
        sheets = {
            folder / SHEET: self.csv().encode(),
            folder / MARKDOWN: ownership.sealed(f"{self.markdown()}\n[//]: # ({ownership.MARK})\n".encode()),
        }
        page = render(
            "leaderboard.html",
            leaderboard=self,
            cells=tables,
            images={
                n: f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}" for n, svg in plots.items()
            },
            downloads=downloads(sheets),
        )
        files: dict[Path, bytes | None] = dict.fromkeys(folder.glob(_plot("*")))
        files |= {folder / _plot(number): svg for number, svg in plots.items()}
        ownership.write_all({**files, **sheets, folder / PAGE: page})
        return folder / PAGE


def leaderboard(runs: RunPath | Iterable[RunPath], out: RunPath | None = None) -> Leaderboard:
    """Rank the rows of several runs, plain or shared. With `out`, write a page and tables into that folder.

    Shared runs are verified first. Nothing that is written holds a reply, a local path or a key.
    """
    opened = [Run(Path(run)) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not opened:
        raise SettingsError("A leaderboard needs runs. Name the folder of one or more.")
    if out is not None:
        _checked(out)
    entrants, left_out = [], {}
    for name, entrant in _entrants(opened).items():
        if why := _why_left_out(entrant.results):
            left_out[name] = why
        else:
            entrants.append(entrant)
    if not entrants:
        name, why = next(iter(left_out.items()))
        raise RunError(f"No run has a row to rank. {name}: {why} Give finished runs that measured `refusal`.")
    found = Leaderboard(boards_of(entrants), entrants, left_out)
    if out is not None:
        found.write(out)
    return found


def _entrants(runs: Sequence[Run]) -> dict[str, Entrant]:
    """By the last part of each folder's path, since the rest may name a person."""
    found, seen = {}, Counter[str]()
    for path, run in {run.path.resolve(): run for run in runs}.items():
        is_shared = (path / SHARED).exists()
        fingerprint = verify_shared(run.path, report=False).fingerprint if is_shared else None
        seen[path.name] += 1
        name = path.name if seen[path.name] == 1 else f"{path.name} ({seen[path.name]})"
        # A shared run's author chose whether its relative paths stay.
        found[name] = Entrant(name, PublicRun.of(run, relative_paths=is_shared), fingerprint)
    return found


def _why_left_out(results: Results) -> str | None:
    if not results.complete:
        return "It is not finished."
    if not results.baseline:
        return results.sentence
    rows = [row for row in results.rows if row.is_candidate]
    if results.baseline.answer_rate is None or any("answer_rate" not in row.changes for row in rows):
        return "It has no rate of benign answers."
    return None


def _checked(out: RunPath) -> Path:
    folder = Path(out).expanduser()
    if blocking := [each for each in (folder, *folder.parents) if each.is_file()]:
        raise SettingsError(f"{blocking[0]} is a file. Give --out a folder.")
    if folder.suffix.lower() in (".html", ".csv", ".md") and not folder.is_dir():
        raise SettingsError(f"{folder} names a file. Give --out a folder: the page is its {PAGE}.")
    if (folder / RECORD).exists():
        raise SettingsError(f"{folder} is a run. Give --out a folder of its own.")
    ownership.check([folder / name for name in (PAGE, SHEET, MARKDOWN)])
    return folder


def _plot(number: int | str) -> str:
    return f"plot-{number}.svg"
