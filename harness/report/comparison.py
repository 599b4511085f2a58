"""Several runs side by side."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from overrefusal.errors import SettingsError
from overrefusal.harness.items.material import REPORTED_SPLIT
from overrefusal.harness.report import columns, ownership, tables, wording
from overrefusal.harness.report.lines import lines_of
from overrefusal.harness.report.losses import refuse_lost_rows
from overrefusal.harness.report.page import table_files
from overrefusal.harness.report.rendering import downloads, render
from overrefusal.harness.run import Run
from overrefusal.harness.store.records import DataInfo, RunRecord

BESIDE = (".csv", ".md", ".tex", ".pdf")


def write_comparison(runs: Sequence[Run], out: str | Path) -> Path:
    """Write the page `out`, or `comparison.html` in that folder, with its tables and figure beside it."""
    from overrefusal.harness.report import figures

    named, page = _named(runs), _page(Path(out).expanduser())
    results = {name: run.results() for name, run in named.items()}
    for name, run in named.items():
        refuse_lost_rows(run.path, results[name])
    warnings, figure = mismatches(runs), figures.trade_offs(results)
    lines = [line for name, found in results.items() for line in lines_of(found, run=name)]
    files: dict[Path, bytes | None] = {
        page.with_suffix(".pdf"): figures.as_pdf(figure) if figure else None,
        **table_files(
            page.with_suffix(""),
            [
                {"run": name, **r.flat(row)}
                for name, r in results.items()
                for row in r.rows_of(REPORTED_SPLIT)
            ],
            tables.paper_table(lines, [columns.RUN, columns.MODEL]),
            f"{len(results)} runs. Each verdict is against its run's own baseline.",
            [*warnings, *(f"{name}: {' '.join(wording.table_notes(r))}" for name, r in results.items())],
        ),
    }
    image = figure and figures.as_data_url(figure)
    content = render(
        "comparison.html", runs=results, warnings=warnings, image=image, downloads=downloads(files)
    )
    ownership.write_all({**files, page: content})
    return page


def mismatches(runs: Sequence[Run]) -> list[str]:
    """A sentence for each yardstick that the runs do not share, such as data, judge or margins."""
    records = {name: run.record for name, run in _named(runs).items()}
    names_by_value: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, subject, value in [*_data(records), *_yardsticks(records)]:
        names_by_value[subject][value].append(name)
    return [
        f"These runs differ in their {subject}, so they do not compare directly: "
        + "; ".join(f"{value} in {', '.join(names)}" for value, names in values.items())
        + "."
        for subject, values in names_by_value.items()
        if len(values) > 1
    ]


def _data(records: Mapping[str, RunRecord]) -> Iterator[tuple[str, str, str]]:
    """The same rows go by one fingerprint, though format 1 took another."""
    groups: dict[str, list[list[DataInfo]]] = defaultdict(list)
    for name, record in records.items():
        for role, data in record.setup.data.items():
            group = next((each for each in groups[role] if all(map(data.has_rows_of, each))), None)
            if group is None:
                groups[role].append(group := [])
            group.append(data)
            yield name, f"{role} data", f"{group[0].rows:,} rows with fingerprint {group[0].fingerprint}"


def _yardsticks(records: Mapping[str, RunRecord]) -> Iterator[tuple[str, str, str]]:
    for name, record in records.items():
        setup = record.setup
        yield name, "judge", str(setup.judge)
        if setup.source != "file":
            yield name, "token limit", str(setup.decoding.get("max_new_tokens"))
            yield name, "temperature", f"{setup.decoding.get('temperature') or 0:g}"
        if record.verb != "eval":
            yield name, "margins", str(record.margins)
            yield name, "verdict rules", f"version {record.rules}"


def _page(out: Path) -> Path:
    if out.is_dir():
        return out / "comparison.html"
    if out.suffix.lower() in (".html", ".htm"):
        return out
    if out.suffix.lower() in BESIDE or out.exists():
        raise SettingsError(
            f"{out} is neither a page nor a folder. Give --out a name such as {out.with_suffix('.html')}: "
            "the tables and the figure go beside it."
        )
    return out / "comparison.html"


def _named(runs: Sequence[Run]) -> Mapping[str, Run]:
    """By the part of each path that tells it from the others."""
    by_path = {run.path.resolve(): run for run in runs}
    if len(by_path) < 2:
        raise SettingsError("A comparison needs two different runs. Name another run's folder.")
    root = os.path.commonpath([path.parent for path in by_path])
    return {path.relative_to(root).as_posix(): run for path, run in by_path.items()}
