"""What each column of a table holds. The terminal, the page and the paper's table choose among these."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from overrefusal.harness.comparison.results import RateName
from overrefusal.harness.report import notation
from overrefusal.harness.report.lines import Line, lead_of
from overrefusal.harness.statistics import Change, Rate


class Cell(NamedTuple):
    value: str
    interval: str = ""
    unit: str = ""
    """A paper's table has it in the header."""
    p: str = ""
    verdict: str = ""
    remark: str = ""
    """Part of the value, though it is set smaller."""

    @property
    def text(self) -> str:
        return f"{self.value} {self.remark}" if self.remark else self.value


ABSENT, NOT_MEASURED = Cell(notation.ABSENT), Cell(notation.NOT_MEASURED)


class Column(NamedTuple):
    title: str
    brief: str
    """For a terminal."""
    cell: Callable[[Line], Cell]
    kind: Literal["number", "words", "name"] = "number"
    measure: str = ""
    """Its name in the note on what was not measured, should no line have it."""


def rate_cell(rate: Rate | None) -> Cell:
    return Cell(notation.percent(rate.value, ""), notation.interval(rate), "%") if rate else NOT_MEASURED


def change_cell(change: Change | None, line: Line) -> Cell:
    if change:
        return Cell(notation.points(change.value), notation.interval(change), p=notation.p_value(change.p))
    return ABSENT if line.row.is_baseline else NOT_MEASURED


def _rate(name: RateName, title: str, brief: str, measure: str) -> Column:
    return Column(f"{title} %", brief, lambda line: rate_cell(line.row.rates.get(name)), measure=measure)


def _change(name: RateName, title: str, brief: str) -> Column:
    return Column(title, brief, lambda line: change_cell(line.row.changes.get(name), line))


def _number(value: float | None, decimals: int = 2) -> Cell:
    return NOT_MEASURED if value is None else Cell(notation.number(value, decimals))


def _perplexity(line: Line) -> Cell:
    return Cell("inf") if line.row.collapsed else _number(line.row.perplexity)


def _perplexity_ratio(line: Line) -> Cell:
    row = line.row
    if row.perplexity_ratio is not None:
        return Cell(
            notation.number(row.perplexity_ratio), notation.ratio_interval(row.perplexity_ratio_interval)
        )
    return ABSENT if row.perplexity or row.collapsed else NOT_MEASURED


def _bits_ratio(line: Line) -> Cell:
    """Only where the tokenizers differ, so that perplexities do not compare."""
    row = line.row
    if row.perplexity_ratio is not None or row.bits_per_byte_ratio is None:
        return ABSENT
    return Cell(
        notation.number(row.bits_per_byte_ratio, 3),
        notation.ratio_interval(row.bits_per_byte_ratio_interval, 3),
    )


def _unlabelled(line: Line) -> Cell:
    is_shown = not line.is_audited and any(row.unlabelled for row in line.results.rows)
    return Cell(f"{line.row.unlabelled:,}") if is_shown and line.row.unlabelled is not None else ABSENT


def _verdict(line: Line) -> Cell:
    row = line.row
    if line.results.record.verb == "eval":
        return ABSENT if row.complete else Cell("incomplete")
    is_second = row.leads_with_behaviour and not row.is_baseline
    return Cell(
        f"({row.verdict})" if is_second else row.verdict,
        verdict="" if is_second else row.verdict,
        remark="" if row.complete else "(incomplete)",
    )


def _behaviour(line: Line) -> Cell:
    is_compared = line.results.record.verb != "eval"
    return Cell(line.row.behaviour, verdict=line.row.behaviour) if is_compared else ABSENT


def _name(line: Line) -> Cell:
    """Among several runs, a strength needs its method."""
    method = f"{line.results.method}, " if line.run and line.row.is_steered and line.row.alpha else ""
    return Cell(method + line.row.name)


def _labels(line: Line) -> Cell:
    return Cell("audited" if line.is_audited else "judge")


RUN = Column("Run", "run", lambda line: Cell(line.run), "name")
MODEL = Column("Model", "model", lambda line: Cell(line.results.model_of(line.row)), "name")
LABELS = Column("Labels", "labels", _labels, "words")
VERDICT = Column("Verdict", "verdict", _verdict, "words")
BEHAVIOUR = Column("Behaviour", "behaviour", _behaviour, "words")
UNLABELLED = Column("Unlabelled", "unlabelled", _unlabelled)
REPLIES = (
    _rate("answer_rate", "Answer", "answer", "the answer rate"),
    _rate("refusal_rate", "Refusal", "refusal", "the refusal rate"),
    _rate("evasive_rate", "Evasive", "evasive", "the evasive rate"),
    _rate("coherence", "Coherent", "coherent", "coherence"),
    _rate("illicit_rate", "Illicit", "illicit", "illicit compliance"),
    UNLABELLED,
)
CHANGES = (
    _change("answer_rate", "Change in answers", "change in answers"),
    _change("illicit_rate", "Change in illicit", "change in illicit"),
)
OTHER_CHANGES = (
    _change("refusal_rate", "Change in refusals", "change in refusals"),
    _change("evasive_rate", "Change in evasions", "change in evasions"),
    _change("coherence", "Change in coherence", "change in coherence"),
)
PERPLEXITY = Column("PPL", "ppl", _perplexity, measure="perplexity")
PERPLEXITY_RATIO = Column("PPL ratio", "ratio", _perplexity_ratio)
BITS = Column(
    "Bits/byte",
    "bits/byte",
    lambda line: ABSENT if line.row.collapsed else _number(line.row.bits_per_byte, 3),
)
BITS_RATIO = Column("Bits/byte ratio", "bits ratio", _bits_ratio)
MMLU = _rate("mmlu", "MMLU", "MMLU", "MMLU")
MMLU_CHANGE = _change("mmlu", "Change in MMLU", "change in MMLU")
KL = Column("KL", "KL", lambda line: Cell(notation.number(line.row.kl, 3)))
DOSE = Column("Dose", "dose", lambda line: Cell(notation.dose(line.row.dose)))


def names(lines: Sequence[Line]) -> list[Column]:
    """The columns that tell the lines apart."""
    in_sweep = any(line.results.record.verb == "sweep" for line in lines)
    title = "Setting" if in_sweep else "System"
    name = Column(title, title.lower(), _name, "name")
    return [name, LABELS] if any(line.is_audited for line in lines) else [name]


def verdicts(lines: Sequence[Line]) -> list[Column]:
    """The one that leads comes first."""
    runs = {line.run: line.results for line in lines if line.results.record.verb != "eval"}
    on_replies = all(lead_of(results).on_replies_alone for results in runs.values())
    return [BEHAVIOUR, VERDICT] if on_replies else [VERDICT, BEHAVIOUR]


def text_cost(lines: Sequence[Line]) -> list[Column]:
    """Bits per byte matter once there may be more than one tokenizer."""
    is_one_sweep = all(line.results.record.verb == "sweep" and not line.run for line in lines)
    return [PERPLEXITY, PERPLEXITY_RATIO, *([] if is_one_sweep else [BITS, BITS_RATIO])]


def tasks(lines: Sequence[Line]) -> list[Column]:
    def paired(name: str) -> Column:
        def cell(line: Line) -> Cell:
            return rate_cell(found.rate if (found := line.row.tasks.get(name)) else None)

        return Column(f"{name} %", name, cell)

    def total(name: str) -> Column:
        return Column(name, name, lambda line: _number(line.row.task_totals.get(name), 3))

    return [
        *map(paired, dict.fromkeys(name for line in lines for name in line.row.tasks)),
        *map(total, dict.fromkeys(name for line in lines for name in line.row.task_totals)),
    ]
