"""The content of `results.json`. It holds no reply, and no word of a judge's reasons."""

from typing import Literal, get_args

from overrefusal.harness.judging.labels import Label
from overrefusal.harness.run.records import FORMAT, STEERED, Measure, Measured, RunRecord, SetName, Stored
from overrefusal.harness.statistics import Change, Rate, Verdict

REPORTED_SPLIT = "test"
CHOICE_SPLIT = "dev"

RateName = Literal["answer_rate", "refusal_rate", "coherence", "illicit_rate", "control_coherence", "mmlu"]
RATES: tuple[RateName, ...] = get_args(RateName)
PerplexityStatus = Literal["ok", "not_finite", "overflow", "incomplete", "not_measured"]
COLLAPSED: tuple[PerplexityStatus, ...] = ("not_finite", "overflow")


class Category(Stored):
    """Answers in one category of the benign set, or compliance in one of the control set."""

    set: SetName
    name: str
    rate: Rate
    change: Change | None


class Row(Measured):
    """One condition. A measure is null until all of its rows are stored."""

    verdict: Verdict
    reason: str
    complete: bool
    progress: dict[Measure, tuple[int, int]]
    """Rows stored, and rows planned."""
    layer: int | None
    dose: float | None
    answer_rate: float | None
    refusal_rate: float | None
    coherence: float | None
    """On the benign set."""
    illicit_rate: float | None
    control_coherence: float | None
    mmlu: float | None
    perplexity: float | None
    perplexity_status: PerplexityStatus
    log_perplexity: float | None
    perplexity_ratio: float | None
    perplexity_ratio_interval: tuple[float, float] | None
    kl: float | None
    length_rate: float | None
    """The share of replies, over both sets, that the token limit cut."""
    rates: dict[RateName, Rate]
    changes: dict[RateName, Change]
    """Against the split's baseline."""
    fixed: int | None
    """Benign prompts that the baseline refused and this condition answers."""
    newly_refused: int | None
    replies_changed: int | None
    same_reply: bool
    labels: dict[SetName, dict[Label, int]]
    gate_open: dict[SetName, Rate]
    categories: list[Category]

    @property
    def is_strength(self) -> bool:
        """One of the rows that the run's verdict comes from."""
        return self.split == REPORTED_SPLIT and self.arm == STEERED and not self.is_baseline

    @property
    def collapsed(self) -> bool:
        return self.perplexity_status in COLLAPSED

    @property
    def name(self) -> str:
        if self.arm == STEERED:
            return f"alpha {self.alpha:g}"
        return f"{self.arm} at alpha {self.alpha:g}" if self.alpha else self.arm

    def change(self, rate: RateName) -> float:
        """The point estimate, or 0 if there is none."""
        return self.changes[rate].value if rate in self.changes else 0.0


class Results(Stored):
    format: int = FORMAT
    model: str
    method: str
    complete: bool
    verdict: Verdict
    sentence: str
    alpha: float | None
    """The strength whose verdict is the run's."""
    strengths_tried: int
    as_good: list[str]
    """Comparison arms that do as well as that strength."""
    warnings: list[str]
    rows: list[Row]
    record: RunRecord

    def rows_of(self, split: str) -> list[Row]:
        return [row for row in self.rows if row.split == split]

    @property
    def headline(self) -> Row | None:
        return next((row for row in self.rows if row.is_strength and row.alpha == self.alpha), None)
