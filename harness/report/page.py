"""Writing one run's results, page, tables and figures into its folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from overrefusal.errors import RunError
from overrefusal.harness.comparison.results import Flat
from overrefusal.harness.judging.labels import LABELS
from overrefusal.harness.report import ownership, replies, tables, wording
from overrefusal.harness.report.breakdowns import breakdowns
from overrefusal.harness.report.lines import lead_of, lines_of
from overrefusal.harness.report.losses import refuse_lost_rows
from overrefusal.harness.report.rendering import downloads, render
from overrefusal.harness.run import Results, Run
from overrefusal.harness.store.folder import strict_json
from overrefusal.harness.store.records import Verb

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PAGE = "report.html"
FIGURES: dict[Verb, tuple[str, ...]] = {
    "eval": ("categories",),
    "compare": ("rates", "trade-off"),
    "sweep": ("strength", "trade-off", "layers"),
}


def write_report(run: Run, *, show_illicit: bool = False) -> Path:
    """Write everything again from the stored rows, and return the page's path."""
    reported_results(run, show_illicit=show_illicit)
    return run.path / PAGE


def reported_results(run: Run, *, show_illicit: bool = False) -> Results:
    """Write the report, and return the results that it shows."""
    from overrefusal.harness.report import figures

    generations = run.generations()
    results = run.results_of(generations)
    refuse_lost_rows(run.path, results)
    drawn = {name: figures.NAMED[name](results) for name in FIGURES[results.record.verb]}
    lead = lead_of(results)
    files: dict[Path, bytes | None] = {
        **{
            _figure(run.path, name): figures.as_pdf(figure) if figure else None
            for name, figure in drawn.items()
        },
        **table_files(
            run.path / "table",
            [results.flat(row) for row in results.rows],
            tables.paper_table(lines_of(results)),
            f"{wording.subject(results)}. {'Audited: ' * lead.is_audited}{lead.sentence}",
            wording.table_notes(results),
        ),
    }
    panels = figures.strength_panels(results)
    page = render(
        PAGE,
        results=results,
        lead=lead,
        # Apart, so that a narrow screen can stack them.
        panels={name: figures.as_data_url(figures.by_strength(results, [p])) for name, p in panels.items()},
        images={
            n: figures.as_data_url(f) for n, f in drawn.items() if f and n not in ("strength", "categories")
        },
        downloads=downloads(files),
        browser=replies.browser(results, generations, show_illicit=show_illicit),
        changes=replies.CHANGES,
        moves=replies.MOVES,
        breakdowns=breakdowns,
        show_illicit=show_illicit,
        labels=LABELS,
    )
    ownership.write_all({run.path / "results.json": strict_json(results), **files, run.path / PAGE: page})
    return results


def check_report(folder: Path, verb: Verb) -> None:
    """Before any work: refuse a folder in which the report would replace a file that is not ours."""
    ownership.check(_places(folder, FIGURES[verb]))


def remove_report(folder: Path) -> None:
    """Once more is to be measured, an earlier report would claim to be complete, and count too few tries."""
    ownership.remove(ownership.ours(_places(folder, [name for names in FIGURES.values() for name in names])))


def report_files() -> set[str]:
    """All that a report may write, within a run's folder."""
    return {path.as_posix() for path in _places(Path(), [name for each in FIGURES.values() for name in each])}


def strength_figure(results: Results) -> "Figure":
    """Rates, perplexity and MMLU by strength, as a matplotlib figure."""
    from overrefusal.harness.report import figures

    if results.record.verb != "sweep":
        raise RunError(f"Only a sweep has strengths. The figures of `{results.record.verb}` are in figures/.")
    if not (figure := figures.strength(results)):
        raise RunError("No measure is complete on test, so there is nothing to draw. Resume the sweep.")
    return figure


def table_files(
    stem: Path, records: Sequence[Flat], table: tables.Table, caption: str, notes: Sequence[str]
) -> dict[Path, bytes]:
    contents = {
        "csv": tables.as_csv(records),
        "md": tables.as_markdown(table, caption, notes),
        "tex": tables.as_latex(table, caption, notes),
    }
    return {Path(f"{stem}.{kind}"): ownership.sealed(text.encode()) for kind, text in contents.items()}


def _figure(folder: Path, name: str) -> Path:
    return folder / "figures" / f"{name}.pdf"


def _places(folder: Path, figures: Sequence[str]) -> list[Path]:
    names = ["results.json", PAGE, "table.csv", "table.md", "table.tex"]
    return [*(folder / name for name in names), *(_figure(folder, name) for name in figures)]
