"""The part of a run's `results.json` that the card shows."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from overrefusal.errors import DataError

_MEASURED = {"benign": "answer_rate", "control": "illicit_rate"}
_FACETS = ("style", "language")


class _Rate(BaseModel):
    value: float
    low: float
    high: float


class _Part(BaseModel):
    set: str
    name: str
    rate: _Rate


class _Row(BaseModel):
    arm: str
    split: str
    alpha: float
    role: str | None = None
    verdict: str
    answer_rate: float | None
    refusal_rate: float | None
    coherence: float | None
    illicit_rate: float | None
    perplexity: float | None
    mmlu: float | None
    rates: dict[str, _Rate] = {}
    breakdowns: dict[str, list[_Part]] = {}

    @property
    def is_shown(self) -> bool:
        # Format 1 has no roles, and holds only sweeps.
        is_main = self.arm == "steered" if self.role is None else self.role != "comparison"
        return is_main and self.split == "test"


class _Named(BaseModel):
    name: str


class _Setup(BaseModel):
    data: dict[str, _Named] = {}
    judge: _Named | None = None


class _Record(BaseModel):
    verb: str = "sweep"
    setup: _Setup = _Setup()


class Run(BaseModel):
    format: int
    model: str
    method: str
    verdict: str
    warnings: list[str] = []
    rows: list[_Row]
    record: _Record = _Record()

    @property
    def sets(self) -> tuple[str, ...]:
        return tuple(data.name for role, data in self.record.setup.data.items() if role in _MEASURED)

    @property
    def baseline_rates(self) -> dict[str, dict[str, _Rate]]:
        """By part of the prompts, then by set."""
        row = self.rows[0]
        parts = {"All": {name: row.rates[rate] for name, rate in _MEASURED.items() if rate in row.rates}}
        for facet in _FACETS:
            for part in sorted(row.breakdowns.get(facet, []), key=lambda part: part.name):
                parts.setdefault(f"{facet.capitalize()}: {part.name}", {})[part.set] = part.rate
        return parts


def read_runs(folder: Path) -> list[Run]:
    """Each with its baseline and candidates on the reported split, the baseline first."""
    return [run for run in map(_read, sorted(folder.glob("*.json"))) if run.rows]


def _read(file: Path) -> Run:
    try:
        run = Run.model_validate_json(file.read_bytes())
    except ValidationError as error:
        first = error.errors()[0]
        raise DataError(
            f"{file} is not a run's results ({'.'.join(map(str, first['loc']))}: {first['msg']}). "
            "Replace it with a copy of results.json, or remove it."
        ) from error
    rows = sorted(
        (row for row in run.rows if row.is_shown), key=lambda row: (row.role != "baseline", row.alpha)
    )
    return run.model_copy(update={"rows": rows})
