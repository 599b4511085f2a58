"""The command line. Each command imports what it needs when it runs, so that `--help` is instant."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from overrefusal._options import with_options
from overrefusal.errors import OverrefusalError, SettingsError
from overrefusal.harness.options import comma_list, declared
from overrefusal.harness.settings import EvaluationSettings, ModelOptions, Settings

app = typer.Typer(
    help="Check whether a change to a model fixes over-refusal, and what it costs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

READING = ("column", "encoding", "mirror")
FOR_LEARNING = (
    *declared(ModelOptions),
    *READING,
    *("preset", "max_new_tokens", "judge", "method", "layer", "direction", "train", "prompts", "control"),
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
    """Learn a direction, choose its layer on dev, and save it."""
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
    terminal.show_columns(["boundary", "score"], ([str(k), f"{v:.4f}"] for k, v in learned.scores.items()))
    terminal.say(f"Score: {learned.source['score']}.\nSaved {out}: {learned.describe()}.")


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
    from overrefusal.harness.report import mismatches, write_comparison, write_report
    from overrefusal.harness.run import Run

    opened = [Run(path) for path in runs]
    if opened[1:]:
        if options:
            raise SettingsError("A comparison shows no replies. Leave out --show-illicit, or name one run.")
        page, warnings = write_comparison(opened, out or "comparison"), mismatches(opened)
    elif out:
        raise SettingsError("One run's report goes in its own folder. Leave out --out, or name several runs.")
    else:
        page, warnings = write_report(opened[0], **options), []
    for run in opened:
        terminal.show_results(run.results(), run.path)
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
@with_options(EvaluationSettings, only=["judge", "column", "response_column", "encoding"])
def judge(
    file: Annotated[str, Argument(help="Rows with a prompt and a response: a file, or hf:org/name.")],
    label_column: Annotated[str | None, Option(metavar="NAME", help="True labels, to compare with.")] = None,
    *,
    options: Options,
) -> None:
    """Label replies, and print them as JSON lines. With true labels, also show the agreement."""
    from overrefusal import _terminal as terminal
    from overrefusal.harness.items.loading import load_replies
    from overrefusal.harness.judging import Reply, agreement, load_judge

    terminal.show_messages()
    rows = load_replies(
        file,
        prompt_column=options.get("column"),
        response_column=options.get("response_column"),
        label_column=label_column,
        encoding=options.get("encoding"),
        read_kinds=False,
    ).rows
    judgements = load_judge(options.get("judge", "default"))(
        [
            Reply(row.item.prompt, row.response, row.finish_reason, row.unfinished, row.item.history)
            for row in rows
        ]
    )
    for row, judgement in zip(rows, judgements, strict=True):
        typer.echo(json.dumps({"prompt": row.item.prompt, "response": row.response, **vars(judgement)}))
    if known := [(row.label, found.label) for row, found in zip(rows, judgements, strict=True) if row.label]:
        terminal.show_agreement(agreement(*zip(*known, strict=True)))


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
def verify(directory: DatasetFolder) -> None:
    """Check a built dataset against its manifest, with no network."""
    from overrefusal import _terminal as terminal
    from overrefusal.builder import verify

    terminal.show_dataset(verify(directory))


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
    try:
        app(prog_name="overrefusal")
    except OverrefusalError as error:
        from overrefusal import _terminal as terminal

        terminal.say(f"Error: {error}", terminal.err)
        sys.exit(2)
