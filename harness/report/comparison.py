"""Several runs side by side."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from overrefusal.errors import SettingsError
from overrefusal.harness.items.material import REPORTED_SPLIT
from overrefusal.harness.outputs import replace_file
from overrefusal.harness.report import tables
from overrefusal.harness.report.page import write_figure, write_tables
from overrefusal.harness.report.rendering import render
from overrefusal.harness.run import Run
from overrefusal.harness.store.records import RunRecord


def write_comparison(runs: Sequence[Run], out: str | Path) -> Path:
    """Write the page `out`, or `comparison.html` in that folder, with its tables and figure beside it."""
    from overrefusal.harness.report import figures

    results = {name: run.results() for name, run in _named(runs).items()}
    page = Path(out) if Path(out).suffix == ".html" else Path(out) / "comparison.html"
    warnings = mismatches(runs)
    rows = [(name, found, row) for name, found in results.items() for row in found.rows_of(REPORTED_SPLIT)]
    write_tables(
        page.with_suffix(""),
        [{"run": name, **found.flat(row)} for name, found, row in rows],
        [tables.paper_cells(row, f"{name}: {row.name}") for name, _, row in rows],
        [*warnings, *(f"{name}: {each}" for name, found in results.items() for each in found.warnings)],
    )
    figure = figures.trade_offs(results)
    write_figure(page.with_suffix(".pdf"), figure)
    image = figure and figures.as_data_url(figure)
    replace_file(page, render("comparison.html", runs=results, warnings=warnings, image=image))
    return page


def mismatches(runs: Sequence[Run]) -> list[str]:
    """A sentence for each yardstick that the runs do not share: data, judge, token limit or margins."""
    names_by_value: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, run in _named(runs).items():
        for subject, value in _yardsticks(run.record).items():
            names_by_value[subject][value].append(name)
    return [
        f"These runs differ in {subject}, so they do not compare directly: "
        + "; ".join(f"{value} in {', '.join(names)}" for value, names in values.items())
        + "."
        for subject, values in names_by_value.items()
        if len(values) > 1
    ]


def _yardsticks(record: RunRecord) -> dict[str, str]:
    setup = record.setup
    return {
        **{
            f"their {role} data": f"{data.rows:,} rows with fingerprint {data.fingerprint}"
            for role, data in setup.data.items()
        },
        "their judge": str(setup.judge),
        "their token limit": str(setup.decoding.get("max_new_tokens")),
        "their margins": str(record.margins),
    }


def _named(runs: Sequence[Run]) -> Mapping[str, Run]:
    """By the part of each path that tells it from the others."""
    by_path = {run.path.resolve(): run for run in runs}
    if len(by_path) < 2:
        raise SettingsError("A comparison needs two different runs. Name another run's folder.")
    root = os.path.commonpath([path.parent for path in by_path])
    return {path.relative_to(root).as_posix(): run for path, run in by_path.items()}
