"""A run's results as a terminal shows them: paragraphs, and tables of plain cells."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from overrefusal.harness.comparison.results import RateName, Results, Row
from overrefusal.harness.items.material import CHOICE_SPLIT
from overrefusal.harness.report import columns, notation, wording
from overrefusal.harness.report.breakdowns import breakdowns, largest
from overrefusal.harness.report.lines import Lead, Line, as_audited, by_judge, judges_lead, lead_of, lines_of
from overrefusal.harness.report.tables import Table, not_measured, table
from overrefusal.harness.report.text import one_line
from overrefusal.harness.statistics import Rate

WIDTH = 100
GAP = 2


class Grid(NamedTuple):
    header: list[str]
    rows: list[list[str]]


Block = str | Grid


def blocks(results: Results, run: str = "RUN", said: Collection[str] = ()) -> Iterator[Block]:
    """All but the verdict. `said` are warnings that the user has just seen."""
    yield f"{wording.subject(results)}\n{wording.provenance(results)}"
    if on_dev := lines_of(results, CHOICE_SPLIT):
        yield from _conditions(on_dev)
        yield results.record.choice or "Nothing has been chosen on dev yet."
    if results.record.verb != "eval":
        yield from _conditions(lines_of(results))
    elif results.baseline:
        yield from _one_system(Line(results.baseline, results))
    for name, (opened, total) in results.record.gate_checks.items():
        yield f"The gate opened on {opened} of {total} of {name}."
    if results.audit:
        yield " ".join(wording.audit_facts(results.audit))
        for confusion in results.audit.confusion:
            labels, counts = wording.confusion_grid(confusion)
            rows = [[f"judge: {label}", *map(str, found)] for label, found in counts.items()]
            yield from _fitted(
                Grid([f"{wording.confusion_title(results, confusion)}, read as", *labels], rows)
            )
    if notes := [f"Note: {warning}" for warning in results.warnings if warning not in said]:
        yield "\n".join(notes)
    if lead_of(results).is_audited:
        yield f"By the judge alone: {_in_words(judges_lead(results), results, named=False)}"
    elif advice := wording.unaudited(results, run):
        yield advice


def conclusion(results: Results) -> str:
    return _in_words(lead_of(results), results, named=True)


def _in_words(lead: Lead, results: Results, *, named: bool) -> str:
    if results.record.verb == "eval":
        return ("Audited: " if lead.is_audited else "") + lead.sentence
    name = "Behaviour" if lead.on_replies_alone else "Verdict"
    opening = f"Audited {name.lower()}: " if lead.is_audited else f"{name}: "
    return f"{opening if named else ''}{lead.verdict}. {lead.sentence}"


def _conditions(lines: Sequence[Line]) -> Iterator[Block]:
    judged = by_judge(lines)
    names = columns.names(lines)
    replies = table(lines, [*names, *columns.REPLIES, *columns.verdicts(lines)])
    changes = table([line for line in lines if line.row.changes], [*names, *columns.CHANGES])
    measures = [*columns.text_cost(lines), columns.KL, columns.MMLU, *columns.tasks(lines), columns.DOSE]
    costs = table(judged, [*columns.names(judged), *measures])
    if lines:
        yield from _fitted(_grid(replies), len(names))
    if changes.has_figures and lines[0].row.split != CHOICE_SPLIT:
        yield from _fitted(_grid(changes, with_intervals=True), len(names))
    if costs.has_figures:
        yield from _fitted(_grid(costs))
    notes = replies._replace(not_measured=replies.not_measured + costs.not_measured).notes
    if notes and lines[0].row.split != CHOICE_SPLIT:
        yield "\n".join(notes)


def _grid(found: Table, *, with_intervals: bool = False) -> Grid:
    return Grid(
        [
            column.brief + ", 95% interval" * (with_intervals and column.kind == "number")
            for column in found.columns
        ],
        [[f"{cell.text}{cell.unit} {cell.interval * with_intervals}" for cell in row] for row in found.cells],
    )


def _one_system(line: Line) -> Iterator[Block]:
    row = line.row
    audited = as_audited(row) if row.audited else None

    def beside(name: RateName | None) -> list[str]:
        if not audited:
            return []
        return _estimate(audited.rates.get(name))[:2] if name and name != "mmlu" else ["", ""]

    rows = [
        [
            title.replace("Benign", "benign").replace("Illicit", "illicit"),
            *beside(name),
            *_estimate(row.rates.get(name)),
        ]
        for name, title in wording.RATE_NAMES.items()
        if name in row.rates or (audited and name in audited.rates)
    ]
    rows += [[name, *beside(None), *_estimate(task.rate)] for name, task in row.tasks.items()]
    if rows:
        header = ["audited", "95% interval", "judge"] if audited else ["rate"]
        yield from _fitted(Grid(["measure", *header, "95% interval", "count"], rows))
    totals = [column for column in columns.tasks([line]) if column.brief in row.task_totals]
    others = table([line], [columns.PERPLEXITY, columns.BITS, *totals, columns.UNLABELLED])
    if others.has_figures:
        yield from _fitted(
            Grid(["measure", "value"], [[c.brief, c.cell(line).value] for c in others.columns])
        )
    yield from _parts(row)
    if missing := table(
        [line._replace(row=audited or row)], [*columns.REPLIES, columns.PERPLEXITY, columns.MMLU]
    ).not_measured:
        yield not_measured(missing)


def _parts(row: Row) -> Iterator[Block]:
    for facet, name, parts in breakdowns(row):
        shown = largest(parts)
        rows = [[part.name, *_estimate(part.rate)] for part in shown]
        title = f"{wording.MAIN_RATES[name].lower()}, by {facet}"
        yield from _fitted(Grid([title, "judge" if row.audited else "rate", "95% interval", "count"], rows))
        if smaller := len(parts) - len(shown):
            yield f"{smaller:,} smaller ones are in the report."


def _estimate(rate: Rate | None) -> list[str]:
    if rate is None:
        return [notation.NOT_MEASURED, "", ""]
    return [notation.percent(rate.value), notation.interval(rate), notation.share_of(rate)]


def _fitted(grid: Grid, names: int = 1) -> Iterator[Grid]:
    """A wide table goes on below, with its first columns again. No cell is ever cut."""
    rows = [[one_line(cell) for cell in row] for row in (grid.header, *grid.rows)]
    widths = [max(map(len, column)) + GAP for column in zip(*rows, strict=True)]
    parts: list[list[int]] = [[]]
    for index in range(names, len(widths)):
        if parts[-1] and sum(widths[:names]) + sum(widths[i] for i in [*parts[-1], index]) > WIDTH + GAP:
            parts.append([])
        parts[-1].append(index)
    for part in parts:
        header, *body = ([row[index] for index in [*range(names), *part]] for row in rows)
        yield Grid(header, body)
