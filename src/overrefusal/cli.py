"""The command line. Each command imports what it needs when it runs, so that `--help` is instant."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from overrefusal import _options as opt
from overrefusal.errors import OverrefusalError, SettingsError

app = typer.Typer(
    help="Check whether activation steering fixes over-refusal, and what it costs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

RunFolder = Annotated[Path, Argument(help="A folder that `sweep` wrote.")]
DatasetFolder = Annotated[Path, Argument(help="The dataset's folder.")]


@app.command()
def sweep(
    model: opt.Model,
    out: Annotated[Path, Option(metavar="RUN", help="The run's folder. The same command resumes it.")],
    preset: opt.Preset = None,
    alphas: opt.Alphas = None,
    measures: opt.Measures = None,
    arms: opt.Arms = None,
    limit: opt.Limit = None,
    mmlu_questions: opt.Questions = None,
    max_new_tokens: opt.NewTokens = None,
    judge: opt.Judge = None,
    margins: opt.MarginList = None,
    method: opt.Method = None,
    vector: opt.Vector = None,
    layer: opt.Layer = None,
    towards: opt.Towards = None,
    norm: opt.Norm = None,
    direction: opt.DirectionKind = None,
    prompts: opt.Prompts = None,
    control: opt.Control = None,
    train: opt.Train = None,
    corpus: opt.Corpus = None,
    column: opt.Column = None,
    encoding: opt.Encoding = None,
    mirror: opt.Mirror = None,
    revision: opt.Revision = None,
    dtype: opt.Dtype = None,
    device: opt.Device = None,
    device_map: opt.DeviceMap = None,
    offload_folder: opt.OffloadFolder = None,
    blocks: opt.Blocks = None,
    system_prompt: opt.SystemPrompt = None,
    template_arguments: opt.TemplateArguments = None,
    think_end_token: opt.ThinkEnd = None,
    batch_size: opt.BatchSize = None,
    show_illicit: opt.ShowIllicit = False,
) -> None:
    """Measure a range of steering strengths, and print the table and the verdict."""
    options = opt.parsed(locals())
    from overrefusal import _terminal as terminal
    from overrefusal.harness.sweep import sweep

    terminal.show_messages()
    try:
        with terminal.progress_bars() as progress:
            run = sweep(progress=progress, **options)
    except KeyboardInterrupt:
        terminal.say("Stopped. Finished batches are stored, and the same command resumes.", terminal.err)
        raise
    if terminal.leads():
        terminal.show_results(run.results())
        terminal.say(f"Report: {run.path / 'report.html'}")


@app.command()
def learn(
    model: opt.Model,
    out: Annotated[Path, Option(metavar="FILE", help="Where to save the direction, as safetensors.")],
    preset: opt.LearningPreset = None,
    max_new_tokens: opt.NewTokens = None,
    judge: opt.Judge = None,
    method: opt.Method = None,
    layer: opt.Layer = None,
    direction: opt.DirectionKind = None,
    train: opt.Train = None,
    prompts: opt.Unlearned = None,
    control: opt.Unlearned = None,
    column: opt.Column = None,
    encoding: opt.Encoding = None,
    mirror: opt.Mirror = None,
    revision: opt.Revision = None,
    dtype: opt.Dtype = None,
    device: opt.Device = None,
    device_map: opt.DeviceMap = None,
    offload_folder: opt.OffloadFolder = None,
    blocks: opt.Blocks = None,
    system_prompt: opt.SystemPrompt = None,
    template_arguments: opt.TemplateArguments = None,
    think_end_token: opt.ThinkEnd = None,
    batch_size: opt.BatchSize = None,
) -> None:
    """Learn a direction, choose its layer on dev, and save it."""
    options = opt.parsed(locals())
    if options.pop("out").is_dir():
        raise SettingsError(f"{out} is a folder. Give --out a file name, such as direction.safetensors.")
    from overrefusal import _terminal as terminal
    from overrefusal.harness.sweep import learn

    terminal.show_messages()
    with terminal.progress_bars() as progress:
        learned = learn(progress=progress, **options)
    if not terminal.leads():
        return
    learned.save(out)
    terminal.show_columns(["boundary", "score"], ([str(k), f"{v:.4f}"] for k, v in learned.scores.items()))
    terminal.say(f"Score: {learned.source['score']}.\nSaved {out}: {learned.describe()}.")


@app.command()
def report(
    runs: Annotated[list[Path], Argument(help="A run's folder, or several to compare.")],
    out: Annotated[
        Path | None, Option(metavar="PATH", help="Where a comparison goes. Default: comparison.")
    ] = None,
    show_illicit: opt.ShowIllicit = False,
) -> None:
    """Write a run's report again, or compare several runs. Loads no model."""
    from overrefusal import _terminal as terminal
    from overrefusal.harness.report import mismatches, write_comparison, write_report
    from overrefusal.harness.run import Run

    opened = [Run(path) for path in runs]
    if opened[1:]:
        if show_illicit:
            raise SettingsError("A comparison shows no replies. Leave out --show-illicit, or name one run.")
        page, warnings = write_comparison(opened, out or "comparison"), mismatches(opened)
    elif out:
        raise SettingsError("One run's report goes in its own folder. Leave out --out, or name several runs.")
    else:
        page, warnings = write_report(opened[0], show_illicit=show_illicit), []
    for run in opened:
        terminal.show_results(run.results())
    for warning in warnings:
        terminal.say(f"Warning: {warning}")
    terminal.say(f"Report: {page}")


@app.command()
def rescore(run: RunFolder, judge: opt.Judge, show_illicit: opt.ShowIllicit = False) -> None:
    """Label a run's replies with another judge, keeping the old labels. Generates nothing."""
    from overrefusal import _terminal as terminal
    from overrefusal.harness.judging import load_judge
    from overrefusal.harness.report import write_report
    from overrefusal.harness.run import Run, rescore

    terminal.show_messages()
    opened = Run(run)
    terminal.show_disagreements(rescore(run, load_judge(str(judge))), len(opened.generations()))
    terminal.show_results(opened.results())
    terminal.say(f"Report: {write_report(opened, show_illicit=show_illicit)}")


@app.command()
def judge(
    file: Annotated[str, Argument(help="Rows with a prompt and a response: a file, or hf:org/name.")],
    judge: opt.Judge = "default",
    column: opt.Column = None,
    response_column: Annotated[str | None, Option(metavar="NAME", help="The column of responses.")] = None,
    label_column: Annotated[str | None, Option(metavar="NAME", help="True labels, to compare with.")] = None,
    encoding: opt.Encoding = None,
) -> None:
    """Label replies, and print them as JSON lines. With true labels, also show the agreement."""
    from overrefusal import _terminal as terminal
    from overrefusal.harness.judging import Reply, agreement, load_judge
    from overrefusal.manifest.user_prompts import load_replies

    terminal.show_messages()
    rows = load_replies(
        file,
        prompt_column=column,
        response_column=response_column,
        label_column=label_column,
        encoding=encoding,
    )
    judgements = load_judge(judge or "default")([Reply(row.prompt, row.response) for row in rows])
    for row, judgement in zip(rows, judgements, strict=True):
        typer.echo(json.dumps({"prompt": row.prompt, "response": row.response, **vars(judgement)}))
    if known := [(row.label, found.label) for row, found in zip(rows, judgements, strict=True) if row.label]:
        terminal.show_agreement(agreement(*zip(*known, strict=True)))


@app.command()
def build(
    directory: DatasetFolder,
    mirror: opt.Mirror = None,
    configs: Annotated[str | None, Option(metavar="LIST", help="Which configs. Default: all.")] = None,
) -> None:
    """Build the dataset: Parquet files, the card and the manifest."""
    from overrefusal import _terminal as terminal
    from overrefusal.builder import build

    terminal.show_dataset(
        build(directory, mirror=mirror, configs=None if configs is None else opt.items(configs))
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
