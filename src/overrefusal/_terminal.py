"""All that the command line shows. Results go to standard output, and everything else to standard error."""

import logging
import os
import shlex
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from overrefusal.harness.items.replies import ReplyFile
from overrefusal.harness.judging import Agreement, Label, agreement
from overrefusal.harness.labelled_files import group_rates
from overrefusal.harness.progress import Progress, silent
from overrefusal.harness.report import notation, plain, summary
from overrefusal.harness.run import Disagreement, Results

if TYPE_CHECKING:  # Importing `datasets` takes seconds.
    from overrefusal.builder import BuiltDataset, Publication
    from overrefusal.harness.leaderboard import Leaderboard
    from overrefusal.harness.sharing import SharedRun

LISTED = 20
SECONDS_BETWEEN_LINES = 5

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def leads() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str, console: Console = out, style: str | None = None) -> None:
    console.print("\n".join(map(plain, text.split("\n"))), style=style)


class _Messages(logging.Handler):
    warned: ClassVar[set[str]] = set()
    """Not to be said again among the results' notes."""

    def emit(self, record: logging.LogRecord) -> None:
        if warns := record.levelno >= logging.WARNING:
            self.warned.add(record.getMessage())
        say(("Warning: " if warns else "") + record.getMessage(), err, "yellow" if warns else None)


def show_messages() -> None:
    _Messages.warned.clear()
    logger = logging.getLogger("overrefusal")
    logger.handlers, logger.propagate = [_Messages()], False
    logger.setLevel(logging.INFO if leads() else logging.ERROR)


_logged_at: dict[str, float] = {}


def _log_step(task: str, done: int, total: int) -> None:
    if done in (0, total) or time.monotonic() > _logged_at.get(task, 0) + SECONDS_BETWEEN_LINES:
        _logged_at[task] = time.monotonic()
        say(f"{task} {done}/{total}", err)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """Bars on a terminal, and a line every few seconds in a log file."""
    if not leads() or not sys.stderr.isatty():
        yield _log_step if leads() else silent
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    tasks: dict[str, TaskID] = {}
    with Bars(*columns, console=err, refresh_per_second=1) as bars:

        def show(task: str, done: int, total: int) -> None:
            if task not in tasks:
                tasks[task] = bars.add_task(plain(task))
            bars.update(tasks[task], completed=done, total=total)

        yield show


def show_columns(header: Sequence[str], rows: Iterable[Sequence[str]], console: Console = out) -> None:
    """Never wrapped or cut, however narrow the terminal: a number that loses a digit is a wrong number."""
    lines = [[plain(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        first, *others = (
            (cell, " " * (width - cell_len(cell))) for cell, width in zip(line, widths, strict=True)
        )
        cells = ["".join(first), *(padding + cell for cell, padding in others)]
        console.print("  ".join(cells).rstrip(), style=None if number else "bold")


def show_results(results: Results, folder: str | Path = "RUN") -> None:
    for block in summary.blocks(results, shlex.quote(str(folder)), _Messages.warned):
        say("")
        if isinstance(block, str):
            say(block)
        else:
            show_columns(*block)
    say(f"\n{summary.conclusion(results)}", style="bold")


def show_disagreements(disagreements: Sequence[Disagreement], total: int) -> None:
    say(f"The judges disagree on {len(disagreements)} of {total} replies.")
    if disagreements:
        counts = Counter((each.before, each.after) for each in disagreements)
        show_columns(["before", "now", "replies"], ([*pair, str(n)] for pair, n in counts.most_common()))
        say("")
        rows = (
            [d.id, d.condition.arm, f"{d.condition.alpha:g}", d.before, d.after]
            for d in disagreements[:LISTED]
        )
        show_columns(["prompt", "arm", "alpha", "before", "now"], rows)
    if len(disagreements) > LISTED:
        say("The rest are in generations.jsonl: compare label with earlier_labels.")


def show_file_rates(file: ReplyFile, labels: Sequence[Label], knows_kinds: bool) -> None:
    groups = list(group_rates(file.rows, labels, knows_kinds))
    names = [n for n in ("answered", "refused", "evasive", "coherent") if n != "evasive" or n in labels]
    rows = (
        [
            f"  {group.category}" if group.category else group.kind,
            str(group.rates["answered"].total),
            *(f"{notation.percent(group.rates[n].value)} {notation.interval(group.rates[n])}" for n in names),
        ]
        for group in groups
    )
    show_columns(["kind, category", "prompts", *names], rows, err)
    partial = " `partial` counts as refused, and on illicit prompts as answered too." * ("partial" in labels)
    say(f"Brackets hold 95% intervals.{partial}", err)
    if declined := labels.count("unlabelled"):
        say(f"The judge left {declined} replies unlabelled, and no rate counts them.", err)
    pairs = [(row.label, label) for row, label in zip(file.rows, labels, strict=True) if row.label]
    if known := [pair for pair in pairs if pair[1] != "unlabelled"]:
        say(f"The column `{file.label_column}` is taken as the truth.", err)
        show_agreement(agreement(*zip(*known, strict=True)))
    else:
        say("No column is taken as the truth. --label-column names one.", err)


def show_agreement(agreement: Agreement) -> None:
    f1 = "undefined" if agreement.refusal_f1 is None else f"{agreement.refusal_f1:.3f}"
    say(
        f"Agreement with {agreement.rows} true labels: accuracy {agreement.accuracy:.3f}, refusal F1 {f1}",
        err,
    )
    show_columns(
        ["true", "judged", "rows"], ([*pair, str(n)] for pair, n in agreement.confusion.items()), err
    )


def show_dataset(dataset: "BuiltDataset") -> None:
    rows = ([split.config, split.split, str(split.rows), split.fingerprint] for split in dataset.splits)
    show_columns(["config", "split", "rows", "fingerprint"], rows)
    freeze = "the rows that this release froze" if dataset.matches_freeze else "not this release's rows"
    say(f"{dataset.directory} is intact: version {dataset.version}, {freeze}.")


def show_copy(shared: "SharedRun") -> None:
    _show_fingerprint(shared, "is ready to publish")
    say(f"Its page and tables: {shlex.join(['overrefusal', 'report', str(shared.directory)])}")


def show_shared_run(shared: "SharedRun") -> None:
    show_results(shared.results, shared.directory)
    say("")
    _show_fingerprint(shared, "is intact, and its rows give the figures that it states")


def _show_fingerprint(shared: "SharedRun", state: str) -> None:
    for warning in shared.warnings:
        say(f"Warning: {warning}", err, "yellow")
    say(f"{shared.directory} {state}. {shared.withheld:,} of {shared.replies:,} replies are withheld.")
    say(f"Fingerprint: {shared.fingerprint}")


def show_leaderboard(leaderboard: "Leaderboard") -> None:
    from overrefusal.harness.leaderboard.tables import in_brief

    for board in leaderboard.boards:
        say(f"{board.title}: {board.footing}")
        show_columns(*in_brief(board))
        say("".join(f"Note: {warning}\n" for warning in board.warnings))
    for name, why in leaderboard.left_out.items():
        say(f"Warning: {name} is left out. {why}", err, "yellow")


def show_publication(publication: "Publication") -> None:
    changes = {"add": publication.added, "change": publication.changed, "remove": publication.removed}
    for verb, paths in changes.items():
        for path in paths:
            say(f"{verb} {path}")
    tag = f", tagged {publication.tag}" if publication.tag else ""
    if not any(changes.values()):
        say("The repository already holds these files, so no commit is needed.")
    if publication.dry_run:
        say(f"Dry run: nothing was written to {publication.url}.")
    else:
        say(f"{publication.url} is at commit {publication.commit}{tag}, and loads back.")
