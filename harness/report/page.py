"""Writing one run's results, page, tables and figures into its folder."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from overrefusal.errors import RunError
from overrefusal.harness.comparison.results import Flat
from overrefusal.harness.items.material import CHOICE_SPLIT, REPORTED_SPLIT
from overrefusal.harness.judging.labels import LABELS
from overrefusal.harness.outputs import replace_file, writing
from overrefusal.harness.report import tables
from overrefusal.harness.report.rendering import render
from overrefusal.harness.report.replies import browser_data
from overrefusal.harness.run import Results, Run
from overrefusal.harness.store.folder import strict_json
from overrefusal.harness.store.records import RunRecord

if TYPE_CHECKING:
    from matplotlib.figure import Figure

INTERVALS = "Brackets hold 95% intervals."


def write_report(run: Run, *, show_illicit: bool = False) -> Path:
    """Write everything again from the stored rows, and return the page's path."""
    from overrefusal.harness.report import figures

    results = run.results()
    replace_file(run.path / "results.json", strict_json(results))
    reported = results.rows_of(REPORTED_SPLIT)
    write_tables(
        run.path / "table",
        [results.flat(row) for row in results.rows],
        [tables.paper_cells(row, row.name) for row in reported],
        [f"Model {results.model}, method {results.method}.", results.sentence, *results.warnings],
    )
    panels = figures.strength_panels(results)
    drawn = {"trade-off": figures.trade_off(results), "layers": figures.layers(results)}
    for name, figure in {"strength": strength_figure(results) if panels else None, **drawn}.items():
        write_figure(run.path / "figures" / f"{name}.pdf", figure)
    page = render(
        "report.html",
        results=results,
        reported=reported,
        candidates=results.rows_of(CHOICE_SPLIT),
        panels={name: figures.as_data_url(figures.by_strength(results, [p])) for name, p in panels.items()},
        images={name: figures.as_data_url(figure) for name, figure in drawn.items() if figure},
        browser=browser_data(results, run.generations(), show_illicit=show_illicit),
        show_illicit=show_illicit,
        labels=LABELS,
        settings=list(_settings(results.record)),
    )
    replace_file(run.path / "report.html", page)
    return run.path / "report.html"


def remove_report(folder: Path) -> None:
    """Once more is to be measured, an earlier report would claim to be complete, and count too few tries."""
    written = ["results.json", "report.html", *(f"table.{kind}" for kind in ("csv", "md", "tex"))]
    for name in [*written, *(f"figures/{figure}.pdf" for figure in ("strength", "trade-off", "layers"))]:
        with writing(folder / name):
            (folder / name).unlink(missing_ok=True)


def strength_figure(results: Results) -> "Figure":
    """Rates, perplexity and MMLU by strength, as a matplotlib figure."""
    from overrefusal.harness.report import figures

    if not (panels := figures.strength_panels(results)):
        raise RunError("No measure is complete on test, so there is nothing to draw. Resume the sweep.")
    return figures.by_strength(results, list(panels.values()))


def write_tables(
    stem: Path, records: Sequence[Flat], cells: Sequence[Sequence[tables.Cell]], notes: Sequence[str]
) -> None:
    contents = {
        "csv": tables.as_csv(records),
        "md": tables.as_markdown(cells, [*notes, INTERVALS]),
        "tex": tables.as_latex(cells, [*notes, INTERVALS]),
    }
    for kind, content in contents.items():
        replace_file(Path(f"{stem}.{kind}"), content.encode())


def write_figure(path: Path, figure: "Figure | None") -> None:
    """With nothing to draw, an earlier figure goes, since it no longer shows these results."""
    from overrefusal.harness.report import figures

    if figure:
        replace_file(path, figures.as_pdf(figure))
    else:
        with writing(path):
            path.unlink(missing_ok=True)


def _settings(record: RunRecord) -> Iterator[tuple[str, str]]:
    setup = record.setup
    yield "Model", f"{setup.model} at {setup.revision}"
    yield "Method", f"{setup.method} {json.dumps(setup.steering, ensure_ascii=False)}"
    if record.vector:
        yield "Vector", f"{record.vector.description}; hash {record.vector.hash}"
    yield "Judge", str(setup.judge)
    for role, data in setup.data.items():
        yield f"Data: {role}", f"{data.name}, {data.rows:,} rows, fingerprint {data.fingerprint}"
    yield "Template", setup.template
    yield "Decoding", json.dumps(setup.decoding, ensure_ascii=False)
    yield "Computed on", f"{setup.device} in {setup.dtype}; {record.hardware}"
    yield "Versions", ", ".join(f"{name} {version}" for name, version in record.versions.items())
