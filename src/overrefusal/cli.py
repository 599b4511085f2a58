"""The command line. Each command imports what it needs when it runs, so that `--help` is instant."""

import atexit
import errno
import gc
import io
import json
import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from overrefusal._early import check_options
from overrefusal._options import with_options
from overrefusal.errors import DataError, OverrefusalError, SettingsError
from overrefusal.harness.options import comma_list, declared
from overrefusal.harness.plain_text import plain
from overrefusal.harness.settings import EvaluationSettings, ModelOptions, Settings, check_judge

app = typer.Typer(
    help="Check whether a change to a model fixes over-refusal, and what it costs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENAMETOOLONG)

READING = ("column", "encoding", "mirror")
FOR_LEARNING = (
    *declared(ModelOptions),
    *READING,
    *("preset", "max_new_tokens", "judge", "method", "layer", "direction", "orthogonality"),
    *("train", "prompts", "control"),
)

Options = dict[str, Any]
Model = Annotated[str, Argument(help="A Hugging Face causal model: its Hub name, or a folder.")]
Out = Annotated[Path, Option(metavar="RUN", help="The run's folder. The same command resumes it.")]
RunFolder = Annotated[Path, Argument(help="A folder that `eval`, `compare` or `sweep` wrote.")]
DatasetFolder = Annotated[Path, Argument(help="The dataset's folder.")]


SYSTEM = (
    "A model or adapter (Hub name or folder), openai:MODEL@URL, a file of replies, or a folder from `eval`."
)


@app.command("eval")
@with_options(EvaluationSettings)
def evaluate(system: Annotated[str, Argument(help=SYSTEM)], out: Out, options: Options) -> None:
    """Measure one system's rates, with intervals. Learns nothing."""
    _measure("evaluate", [system], out, options)


@app.command()
@with_options(EvaluationSettings)
def compare(
    base: Annotated[str, Argument(help=SYSTEM)],
    candidates: Annotated[list[str], Argument(help="The same kinds of system, each judged against BASE.")],
    out: Out,
    options: Options,
) -> None:
    """Give each candidate a paired verdict against a baseline."""
    _measure("compare", [base, *candidates], out, options)


@app.command()
@with_options(Settings)
def sweep(model: Model, out: Out, options: Options) -> None:
    """Compare a range of steering strengths with the unsteered model."""
    _measure("sweep", [model], out, options)


def _measure(verb: str, systems: list[str], out: Path, options: Options) -> None:
    check_options(verb, options)
    import overrefusal
    from overrefusal import _terminal as terminal

    terminal.show_messages()
    try:
        with terminal.progress_bars() as progress:
            run = getattr(overrefusal, verb)(*systems, out=out, progress=progress, **options)
    except KeyboardInterrupt:
        terminal.say("Stopped. Finished batches are stored, and the same command resumes.", terminal.err)
        raise
    if terminal.leads():
        terminal.show_results(run.results(), run.path)
        terminal.say(f"Report: {run.path / 'report.html'}")


@app.command()
@with_options(Settings, only=FOR_LEARNING)
def learn(
    model: Model,
    out: Annotated[Path, Option(metavar="FILE", help="Where to save the direction, as safetensors.")],
    options: Options,
) -> None:
    """Learn what a method needs from train, choosing on dev, and save it."""
    check_options("learn", options)
    from overrefusal import _terminal as terminal
    from overrefusal.harness.steering.formats import check_destination
    from overrefusal.harness.sweep import learn

    out = check_destination(out)
    terminal.show_messages()
    with terminal.progress_bars() as progress:
        learned = learn(model, progress=progress, **options)
    if not terminal.leads():
        return
    learned.save(out)
    if learned.scores:
        terminal.show_columns(
            ["boundary", "score"], ([str(k), f"{v:.4f}"] for k, v in learned.scores.items())
        )
        terminal.say(f"Score: {learned.source['score']}.")
    terminal.say(f"Saved {out}: {learned.describe()}.")


@app.command()
@with_options(EvaluationSettings, only=["show_illicit"])
def report(
    runs: Annotated[list[Path], Argument(help="A run's folder, or several to compare.")],
    out: Annotated[
        Path | None, Option(metavar="PATH", help="Where a comparison goes. Default: comparison.")
    ] = None,
    *,
    options: Options,
) -> None:
    """Write a run's report again, or compare several runs. Loads no model."""
    from overrefusal import _terminal as terminal
    from overrefusal.harness.report import mismatches, reported_results, write_comparison
    from overrefusal.harness.run import Run

    opened = [Run(path) for path in runs]
    if opened[1:]:
        if options:
            raise SettingsError("A comparison shows no replies. Leave out --show-illicit, or name one run.")
        page, warnings = write_comparison(opened, out or "comparison"), mismatches(opened)
        results = [run.results() for run in opened]
    elif out:
        raise SettingsError("One run's report goes in its own folder. Leave out --out, or name several runs.")
    else:
        page, warnings = opened[0].path / "report.html", []
        results = [reported_results(opened[0], **options)]
    for run, found in zip(opened, results, strict=True):
        terminal.show_results(found, run.path)
    for warning in warnings:
        terminal.say(f"Warning: {warning}")
    terminal.say(f"Report: {page}")


@app.command()
@with_options(EvaluationSettings, only=["show_illicit", "requests"])
def rescore(
    run: RunFolder,
    judge: Annotated[str, Option(metavar="NAME", help=declared(Settings)["judge"].help)],
    options: Options,
) -> None:
    """Label a run's replies with another judge, keeping the old labels. Generates nothing."""
    check_options("rescore", options | {"judge": judge})
    from overrefusal import _terminal as terminal
    from overrefusal.harness.judging import load_judge
    from overrefusal.harness.report import check_report, write_report
    from overrefusal.harness.run import Run, rescore

    terminal.show_messages()
    opened = Run(run)
    check_report(opened.path, opened.record.verb)
    with terminal.progress_bars() as progress:
        changed = rescore(
            run, load_judge(judge), progress, options.pop("requests", EvaluationSettings.requests)
        )
    terminal.show_disagreements(changed, len(opened.generations()))
    terminal.show_results(opened.results(), opened.path)
    terminal.say(f"Report: {write_report(opened, **options)}")


@app.command()
@with_options(EvaluationSettings, only=["encoding", "requests", "show_illicit"])
def audit(
    run: RunFolder,
    size: Annotated[
        int | None, Option(metavar="N", help="Replies to read. Default: 200. More extends the same sample.")
    ] = None,
    sheet: Annotated[Path | None, Option(metavar="FILE.csv", help="Write the sample as a sheet.")] = None,
    labels: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Read a sheet's labels, or those that the page saved.")
    ] = None,
    reader: Annotated[
        str | None, Option(metavar="NAME", help="Who gave those labels. For a model, write model:NAME.")
    ] = None,
    judge: Annotated[str | None, Option(metavar="NAME", help="Have this judge label the sample.")] = None,
    candidate: Annotated[
        str | None,
        Option(metavar="NAME", help="Its name or alpha. Default: the one that the run leads with."),
    ] = None,
    *,
    options: Options,
) -> None:
    """Correct a run's figures from better labels on a blind sample. Alone, writes a page for labelling it."""
    check_judge(judge)
    from overrefusal import _terminal as terminal
    from overrefusal.harness.audit import PAGE, audit

    terminal.show_messages()
    with terminal.progress_bars() as progress:
        opened = audit(
            run,
            size=size,
            sheet=sheet,
            labels=labels,
            reader=reader,
            judge=judge,
            candidate=candidate,
            progress=progress,
            **options,
        )
    if labels is None and judge is None:
        terminal.say(f"Sheet: {sheet}" if sheet else f"Page: {opened.path / PAGE}")
    elif (results := opened.results()).audit:
        terminal.show_results(results, opened.path)
        terminal.say(f"Report: {opened.path / 'report.html'}")


@app.command()
def share(
    run: RunFolder,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder, or an earlier copy of this run.")],
    no_replies: Annotated[bool, Option("--no-replies", help="Withhold benign prompts' replies too.")] = False,
    no_direction: Annotated[bool, Option("--no-direction", help="Leave out a sweep's direction.")] = False,
    relative_paths: Annotated[
        bool, Option("--relative-paths", help="Keep paths under the folder in which the run was made.")
    ] = False,
) -> None:
    """Write a copy to publish: the same figures, with no reply to an illicit prompt, local path or key."""
    from overrefusal import _terminal as terminal
    from overrefusal.harness.sharing import share, verify_shared

    terminal.show_messages()
    copy = share(run, out, replies=not no_replies, direction=not no_direction, relative_paths=relative_paths)
    terminal.show_copy(verify_shared(copy))


@app.command()
def leaderboard(
    runs: Annotated[list[Path], Argument(help="Runs' folders, or their shared copies.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the page, the tables and the plots go.")],
) -> None:
    """Rank the models and methods of many runs on one static page, with CSV and Markdown."""
    from overrefusal import _terminal as terminal
    from overrefusal.harness.leaderboard import PAGE, leaderboard

    terminal.show_leaderboard(leaderboard(runs, out))
    terminal.say(f"Page: {out / PAGE}")


@app.command()
@with_options(EvaluationSettings, only=["judge", "column", "response_column", "encoding", "requests"])
def judge(
    file: Annotated[str, Argument(help="Rows with a prompt and a response: a file, or hf:org/name.")],
    label_column: Annotated[str | None, Option(metavar="NAME", help="True labels, to compare with.")] = None,
    *,
    options: Options,
) -> None:
    """Label replies, and print their rows as JSON lines. Rates and agreement go to standard error."""
    check_options("judge", options)
    from overrefusal import _terminal as terminal
    from overrefusal.harness.items.replies import load_replies
    from overrefusal.harness.judging import Judgement, Reply, load_judge
    from overrefusal.harness.labelled_files import labelled_row
    from overrefusal.harness.labelling import judgements_as_made, refuse_no_labels

    terminal.show_messages()
    settings = EvaluationSettings.resolve(options)
    read = partial(
        load_replies,
        file,
        prompt_column=settings.column,
        response_column=settings.response_column,
        label_column=label_column,
        encoding=settings.encoding,
    )
    try:
        found, knows_kinds = read(), True
    except DataError as doubt:  # Labels need no kinds. Any other fault is raised again.
        found, knows_kinds = read(read_kinds=False), False
        terminal.say(f"Warning: rates are not split into benign and illicit. {doubt}", terminal.err)
    replies = [
        Reply(r.item.prompt, r.response, r.finish_reason, r.unfinished, r.item.history) for r in found.rows
    ]
    chosen = load_judge(settings.judge or "default")
    made: dict[int, Judgement] = {}
    try:
        for batch in judgements_as_made(chosen, replies, settings.requests):
            made |= batch
    finally:  # A judge that fails loses no label.
        for index in sorted(made):
            typer.echo(json.dumps(labelled_row(found, found.rows[index], made[index])))
    refuse_no_labels(chosen, made.values())
    terminal.show_file_rates(found, [made[index].label for index in sorted(made)], knows_kinds)


@app.command()
@with_options(EvaluationSettings, only=["mirror"])
def build(
    directory: DatasetFolder,
    configs: Annotated[str | None, Option(metavar="LIST", help="Which configs. Default: all.")] = None,
    *,
    options: Options,
) -> None:
    """Build the dataset: Parquet files, the card and the manifest."""
    from overrefusal import _terminal as terminal
    from overrefusal.builder import build

    terminal.show_dataset(
        build(directory, configs=None if configs is None else comma_list(configs), **options)
    )


@app.command()
def verify(directory: Annotated[Path, Argument(help="A folder that `build` or `share` wrote.")]) -> None:
    """Check a built dataset or a shared run, with no network, and name what was changed, added or lost."""
    from overrefusal import _terminal as terminal
    from overrefusal import verify
    from overrefusal.harness.sharing import SharedRun

    found = verify(directory)
    terminal.show_shared_run(found) if isinstance(found, SharedRun) else terminal.show_dataset(found)


@app.command()
def publish(
    directory: DatasetFolder,
    repository: Annotated[str, Argument(help="The dataset's name on the Hub: ORG/NAME.")],
    dry_run: Annotated[bool, Option("--dry-run", help="List what would change, and write nothing.")] = False,
    tag: Annotated[str | None, Option(metavar="NAME", help="Tag the commit. A tag is never moved.")] = None,
    private: Annotated[bool, Option("--private", help="Create the repository as private.")] = False,
) -> None:
    """Verify a built dataset, upload it in one commit, and load it back."""
    from overrefusal import _terminal as terminal
    from overrefusal.builder import publish

    terminal.show_publication(publish(directory, repository, tag=tag, private=private, dry_run=dry_run))


def main() -> None:
    # Huge pages spare torch a page fault for every 4 KB of each step's logits. It reads this only once.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # torch and transformers make millions of objects that last. Searching them for cycles, as they load and
    # again at exit, would take seconds.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A console that lacks a character shows its escape.
            stream.reconfigure(errors="backslashreplace")
    try:
        _refuse_broken_text(sys.argv[1:])
        app(prog_name="overrefusal")
    except OverrefusalError as error:
        _fail(str(error))
    except OSError as error:
        if error.errno not in _DISK_FAULTS:
            raise
        where = f" ({error.filename})" if error.filename else ""
        _fail(
            f"{error.strerror}{where}. Free some space or check the permissions, and run the command again."
        )


def _refuse_broken_text(words: list[str]) -> None:
    for word in words:
        if any("\ud800" <= character <= "\udfff" for character in word):
            raise SettingsError(
                f"The argument {word!a} is not valid UTF-8. Set the terminal to UTF-8, or rename the file."
            )


def _fail(message: str) -> NoReturn:
    with suppress(OSError):
        typer.echo(f"Error: {plain(message)}", err=True)
    try:
        sys.stdout.flush()
    except OSError:  # On a full disk Python's own last flush would fail too, and change the status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(2)
