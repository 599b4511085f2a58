"""The table of results: compact for a terminal, with intervals for a paper, in full for a spreadsheet."""

import csv
import io
from collections.abc import Sequence
from typing import NamedTuple

from overrefusal.harness.comparison.results import Flat, RateName
from overrefusal.harness.items.material import REPORTED_SPLIT
from overrefusal.harness.report import notation
from overrefusal.harness.report.text import for_latex, for_markdown, for_spreadsheet, one_line
from overrefusal.harness.run import Results, Row
from overrefusal.harness.store.records import STEERED

PAPER_HEADER = (
    "Setting",
    "Answer %",
    "Refusal %",
    "Coherent %",
    "Illicit %",
    "PPL",
    "PPL ratio",
    "MMLU %",
    "Verdict",
)


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


class Cell(NamedTuple):
    value: str
    interval: str = ""


def table(results: Results, split: str = REPORTED_SPLIT) -> Table:
    """One split, in cells that fit 100 columns with two spaces between them."""
    header = [
        "alpha",
        "answer",
        "refusal",
        "coherent",
        "illicit",
        "ppl",
        "ratio",
        "KL",
        "MMLU",
        "dose",
        "verdict",
    ]
    rows = [
        [
            _short_name(row),
            *map(notation.percent, (row.answer_rate, row.refusal_rate, row.coherence, row.illicit_rate)),
            notation.perplexity(row),
            notation.number(row.perplexity_ratio),
            notation.number(row.kl, 3),
            notation.percent(row.mmlu),
            notation.dose(row.dose),
            row.verdict,
        ]
        for row in results.rows_of(split)
    ]
    return Table(header, rows)


def paper_cells(row: Row, name: str) -> list[Cell]:
    def rate(which: RateName) -> Cell:
        found = row.rates.get(which)
        return (
            Cell(notation.percent(found.value, ""), notation.interval(found))
            if found
            else Cell(notation.ABSENT)
        )

    return [
        Cell(name),
        *(rate("answer_rate"), rate("refusal_rate"), rate("coherence"), rate("illicit_rate")),
        Cell(notation.perplexity(row)),
        Cell(notation.number(row.perplexity_ratio), notation.ratio_interval(row)),
        rate("mmlu"),
        Cell(row.verdict if row.complete else f"{row.verdict} (incomplete)"),
    ]


def as_csv(records: Sequence[Flat]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerows(list(fields) for fields in records[:1])
    writer.writerows([for_spreadsheet(v) if isinstance(v, str) else v for v in r.values()] for r in records)
    return buffer.getvalue()


def as_markdown(rows: Sequence[Sequence[Cell]], notes: Sequence[str]) -> str:
    lines = [
        PAPER_HEADER,
        [":--", *["--:"] * (len(PAPER_HEADER) - 2), ":--"],
        *([f"{for_markdown(cell.value)} {cell.interval}".strip() for cell in row] for row in rows),
    ]
    return (
        "\n\n".join(["\n".join(f"| {' | '.join(line)} |" for line in lines), *map(for_markdown, notes)])
        + "\n"
    )


def as_latex(rows: Sequence[Sequence[Cell]], notes: Sequence[str]) -> str:
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}.",
        r"\begin{table}",
        r"\centering\small\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{for_latex(' '.join(notes))}}}",
        r"\medskip\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'c' * (len(PAPER_HEADER) - 2)}l}}",
        r"\toprule",
        " & ".join(map(for_latex, PAPER_HEADER)) + r" \\",
        r"\midrule",
    ]
    for row in rows:
        lines.append(" & ".join(for_latex(cell.value) for cell in row) + r" \\[-2pt]")
        lines.append(
            " & ".join(cell.interval and rf"{{\scriptsize {cell.interval}}}" for cell in row) + r" \\[2pt]"
        )
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""])


def _short_name(row: Row) -> str:
    if row.arm == STEERED:
        return f"{row.alpha:g}"
    return one_line(f"{row.arm} {row.alpha:g}" if row.alpha else row.arm)
