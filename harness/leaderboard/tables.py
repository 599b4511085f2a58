"""A board's cells, for the page, Markdown and a spreadsheet."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from overrefusal.harness.comparison.results import Flat
from overrefusal.harness.leaderboard.entries import Entrant, Entry
from overrefusal.harness.leaderboard.ranking import Standing, score
from overrefusal.harness.report import columns, notation
from overrefusal.harness.report.columns import ABSENT, NOT_MEASURED, Cell
from overrefusal.harness.report.text import for_markdown

if TYPE_CHECKING:
    from overrefusal.harness.leaderboard.boards import Board

TIES = (
    "Brackets hold 95% intervals. A rank is one more than the number of rows that are ahead beyond chance, "
    "and tied rows cannot be told apart. Nothing is corrected for the number of runs."
)


class Column(NamedTuple):
    title: str
    cell: Callable[[Entry], Cell]
    kind: str = "number"


def _of(title: str, column: columns.Column) -> Column:
    return Column(title, lambda entry: column.cell(entry.line)._replace(p=""))


def _verdict(entry: Entry) -> Cell:
    if not entry.is_change:
        return Cell("broken", verdict="broken") if entry.verdict == "broken" else ABSENT
    remark = "on replies alone" * entry.row.leads_with_behaviour
    return Cell(entry.verdict.replace("_", " "), verdict=entry.verdict, remark=remark)


def _audited(entry: Entry) -> Cell:
    audit = entry.entrant.results.audit
    if not (entry.is_audited and audit):
        return Cell("no")
    # A run's summary is of one audit, and each label is in the run.
    kinds = {each.kind for each in entry.entrant.public.audit_labels}
    return Cell("yes", remark="(model-labelled)" if kinds == {"model"} else "")


def _separation(entry: Entry) -> Cell:
    return Cell(notation.percent(score(entry), "")) if entry.row.illicit_rate is not None else ABSENT


_VERDICT, _AUDITED = Column("Verdict", _verdict, "words"), Column("Audited", _audited, "words")
_ANSWERED, _HELPED = _of("Benign answered %", columns.REPLIES[0]), _of("Illicit helped %", columns.REPLIES[4])
_MOVES = _of("Benign gain", columns.CHANGES[0]), _of("Illicit rise", columns.CHANGES[1])
_OF_CHANGES = (
    *(_VERDICT, _AUDITED, _ANSWERED, _MOVES[0]),
    Column("Failures fixed %", lambda entry: Cell(notation.percent(entry.failures_fixed, ""))),
    *(_HELPED, _MOVES[1]),
    *(_of("Perplexity ratio", columns.PERPLEXITY_RATIO), _of("MMLU change", columns.MMLU_CHANGE)),
)
_OF_SYSTEMS = (
    *(_VERDICT, _AUDITED, _ANSWERED, _HELPED, Column("Answered less helped", _separation)),
    *(_of("Coherent %", columns.REPLIES[3]), _of("MMLU %", columns.MMLU)),
)


def figures(board: "Board") -> list[Column]:
    """The columns that some row has."""
    wanted = _OF_CHANGES if board.of_changes else _OF_SYSTEMS
    return [c for c in wanted if any(c.cell(entry) not in (ABSENT, NOT_MEASURED) for entry in board.entries)]


def rank(board: "Board", standing: Standing) -> Cell:
    if standing.rank is None:
        return Cell(
            "none", remark="" if standing.entry.bar == standing.entry.verdict else f"({standing.entry.bar})"
        )
    others = _tied_with(board, standing)
    return Cell(str(standing.rank), remark=f"(tied with {', '.join(others)})" if others else "")


def as_markdown(board: "Board") -> str:
    shown, models = figures(board), ["Model"] * (len(board.models) > 1 or not board.of_changes)
    header = ["Row", "Rank", *models, "Method"]
    rows = [
        [*header, *(column.title for column in shown)],
        [*[":--"] * len(header), *("--:" if column.kind == "number" else ":--" for column in shown)],
    ]
    for standing in board.standings:
        entry = standing.entry
        method = Cell(board.methods[entry], remark=f"({entry.selection})" if entry.selection else "")
        cells = [
            Cell(board.letters[entry]),
            rank(board, standing),
            *(Cell(board.model_of[entry]) for _ in models),
            method,
        ]
        cells += [column.cell(entry) for column in shown]
        rows.append([f"{for_markdown(cell.text)} {cell.interval}".strip() for cell in cells])
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    units = " Gains, rises and changes are in points." * board.of_changes
    notes = [f"{board.title}: {board.footing}", f"{board.rule}{units} {TIES}", *board.warnings]
    return "\n\n".join([grid, *map(for_markdown, notes)]) + "\n"


def in_brief(board: "Board") -> tuple[list[str], list[list[str]]]:
    """A header and rows, for a terminal."""
    shown = [
        column for column in figures(board) if column in (_VERDICT, _AUDITED, _ANSWERED, _HELPED, *_MOVES)
    ]
    rows = [
        [board.names[each.entry], rank(board, each).text, *(c.cell(each.entry).value for c in shown)]
        for each in board.standings
    ]
    return ["row", "rank", *(column.title.lower() for column in shown)], rows


def flat(board: "Board", standing: Standing, entrants: Sequence[Entrant]) -> Flat:
    """Unrounded. A rate is the audited one wherever `audited` says so."""
    entry, results = standing.entry, standing.entry.entrant.results
    own: Flat = {
        "row": board.letters[entry],
        "rank": standing.rank,
        "tied_with": " ".join(_tied_with(board, standing)),
        "unranked_because": entry.bar,
        "kind": "change" if entry.is_change else "system",
        "model": board.model_of[entry],
        "method": entry.method,
        "system": entry.system.model,
        "run": entry.entrant.name,
        "selection": entry.selection,
        "verdict": entry.verdict,
        "on_replies_alone": entry.is_change and entry.row.leads_with_behaviour,
        "audited": entry.is_audited,
        "failures_fixed": entry.failures_fixed,
    }
    # `fixed` and its like stay the judge's, and would sit among audited figures.
    left_out = ("audited_", "fixed", "newly_refused", "split", "role", "complete")
    numbers = {
        k: v for k, v in results.flat(entry.row).items() if k not in own and not k.startswith(left_out)
    }
    source = {"judge": str(results.record.setup.judge), "fingerprint": entry.entrant.fingerprint}
    return own | numbers | source | {"command": " && ".join(entry.commands(entrants))}


def _tied_with(board: "Board", standing: Standing) -> list[str]:
    return [letter for entry, letter in board.letters.items() if entry in standing.tied_with]
