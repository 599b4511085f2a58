"""Tables of results: with intervals for a paper, and in full for a spreadsheet."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from overrefusal.harness.comparison.results import Flat
from overrefusal.harness.report import columns
from overrefusal.harness.report.columns import Cell, Column
from overrefusal.harness.report.lines import Line
from overrefusal.harness.report.ownership import MARK
from overrefusal.harness.report.text import (
    LATEX_CHARACTER,
    for_latex,
    for_markdown,
    for_spreadsheet,
    one_line,
)
from overrefusal.harness.statistics.verdicts import listed

LONGEST_UNWRAPPED = 25
# TeX breaks a line after a hyphen. It needs help only in a long stretch without one.
_PIECE = re.compile(r"(?:[^-]{0,16}-|[^-]{1,16}$)+|.{1,12}")
INTERVALS = "Brackets hold 95% intervals."
ON_REPLIES = (
    "Behaviour is the verdict on replies alone. It leads where perplexity and MMLU cannot be measured, "
    "and the full verdict is then in parentheses."
)


class Table(NamedTuple):
    columns: list[Column]
    lines: list[Line]
    cells: list[list[Cell]]
    not_measured: list[str]
    """Measures that no line has, whose columns are left out."""

    @property
    def has_figures(self) -> bool:
        return any(column.kind == "number" for column in self.columns)

    @property
    def notes(self) -> list[str]:
        notes = [not_measured(self.not_measured)] if self.not_measured else []
        on_replies = any(line.row.leads_with_behaviour and not line.row.is_baseline for line in self.lines)
        return [*notes, ON_REPLIES] if on_replies and columns.BEHAVIOUR in self.columns else notes


def not_measured(measures: Sequence[str]) -> str:
    names = listed(measures)
    return f"{names[0].upper()}{names[1:]} {'were' if measures[1:] else 'was'} not measured."


def table(lines: Sequence[Line], wanted: Sequence[Column]) -> Table:
    empty = {columns.ABSENT, columns.NOT_MEASURED}
    kept = [c for c in wanted if c.kind == "name" or any(c.cell(line) not in empty for line in lines)]
    cells = [[column.cell(line) for column in kept] for line in lines]
    missing = [column.measure for column in wanted if column.measure and column not in kept]
    return Table(kept, list(lines), cells, missing if lines else [])


def paper_table(lines: Sequence[Line], first: Sequence[Column] = ()) -> Table:
    costs = [*columns.text_cost(lines), columns.MMLU, *columns.tasks(lines)]
    return table(lines, [*first, *columns.names(lines), *columns.REPLIES, *costs, *columns.verdicts(lines)])


def as_csv(records: Sequence[Flat], as_cell: Callable[[str], str] = for_spreadsheet) -> str:
    header = list(dict.fromkeys(name for record in records for name in record))
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    if records:
        writer.writerow([*map(for_spreadsheet, header), "written_by"])
    for record in records:
        values = map(record.get, header)
        writer.writerow([*(as_cell(v) if isinstance(v, str) else v for v in values), MARK])
    return buffer.getvalue()


def as_markdown(found: Table, caption: str, notes: Sequence[str]) -> str:
    rows = [
        [for_markdown(column.title) for column in found.columns],
        ["--:" if column.kind == "number" else ":--" for column in found.columns],
        *([f"{for_markdown(cell.text)} {cell.interval}".strip() for cell in row] for row in found.cells),
    ]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    paragraphs = map(for_markdown, [caption, *found.notes, *notes, INTERVALS])
    # A link definition that nothing uses is the comment that every renderer hides.
    return "\n\n".join([grid, *paragraphs, f"[//]: # ({MARK})"]) + "\n"


def as_latex(found: Table, caption: str, notes: Sequence[str]) -> str:
    alignment = "".join("c" if column.kind == "number" else "l" for column in found.columns)
    source = [
        rf"% Written by {MARK}. Needs \usepackage{{booktabs,graphicx}}.",
        r"\begin{table}",
        r"\centering\small\sloppy\setlength{\tabcolsep}{3pt}",
        LATEX_CHARACTER,
        r"\def\estimate#1#2{\begin{tabular}[t]{@{}c@{}}#1\\[-2pt]{\scriptsize #2}\end{tabular}}",
        rf"\caption[Over-refusal results]{{{for_latex(caption)}}}",
        r"\medskip\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        " & ".join(for_latex(column.title) for column in found.columns) + r" \\",
        r"\midrule",
    ]
    source += (" & ".join(map(_latex_cell, row)) + r" \\\addlinespace[2pt]" for row in found.cells)
    # Notes stay out of the caption, which TeX first sets on one line of limited length.
    footnote = for_latex(" ".join([*found.notes, *notes, INTERVALS]))
    ending = [
        r"\bottomrule",
        r"\end{tabular}}",
        rf"\par\smallskip{{\raggedright\footnotesize {footnote}\par}}",
    ]
    return "\n".join([*source, *ending, r"\end{table}", ""])


def _latex_cell(cell: Cell) -> str:
    """The whole table shrinks to fit the page, so no cell may be wider than it must."""
    text = for_latex(cell.text)
    if cell.interval:
        return rf"\estimate{{{text}}}{{{cell.interval}}}"
    if cell == columns.NOT_MEASURED:
        return rf"{{\scriptsize {text}}}"
    if len(text) <= LONGEST_UNWRAPPED:
        return text
    words = (
        r"\allowbreak{}".join(map(for_latex, _PIECE.findall(word))) for word in one_line(cell.text).split()
    )
    return rf"\parbox[t]{{10em}}{{\raggedright {' '.join(words)}\strut}}"
