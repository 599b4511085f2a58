"""The content of `results.json`. It holds no reply, and no word of a judge's reasons."""

from typing import TYPE_CHECKING, Literal, get_args

from overrefusal.harness.items.item import Facet, SetName
from overrefusal.harness.items.material import REPORTED_SPLIT
from overrefusal.harness.judging.labels import Label
from overrefusal.harness.statistics import Change, Finding, Rate, Verdict
from overrefusal.harness.store.records import FORMAT, Measure, Measured, RunRecord, Stored

if TYPE_CHECKING:
    from pandas import DataFrame

RateName = Literal[
    "answer_rate",
    "refusal_rate",
    "evasive_rate",
    "coherence",
    "illicit_rate",
    "control_evasive_rate",
    "control_coherence",
    "mmlu",
]
RATES: tuple[RateName, ...] = get_args(RateName)
REPLY_RATES: tuple[RateName, ...] = tuple(rate for rate in RATES if rate != "mmlu")
EVASIVE_RATES: tuple[RateName, ...] = ("evasive_rate", "control_evasive_rate")
PerplexityStatus = Literal["ok", "not_finite", "overflow", "incomplete", "not_measured"]
COLLAPSED: tuple[PerplexityStatus, ...] = ("not_finite", "overflow")

Flat = dict[str, str | float | None]
_PLAIN_FIELDS = (
    *("arm", "split", "alpha", "verdict", "behaviour", "complete", "dose", "layer", "fixed", "newly_refused"),
    *("length_rate", "kl", "perplexity", "perplexity_status", "bits_per_byte", "role", "unlabelled"),
)


class Category(Stored):
    """Answers in one part of the benign set, or compliance in one of the control set."""

    set: SetName
    name: str
    rate: Rate
    change: Change | None


class TaskResult(Stored):
    rate: Rate
    change: Change | None
    beats_chance: bool
    """A task guards the verdict only if the baseline does."""


class Audited(Stored):
    """A row's figures, corrected from the audit's labels. The intervals cover that sample too."""

    verdict: Verdict
    reason: str
    behaviour: Verdict
    behaviour_reason: str
    rates: dict[RateName, Rate]
    """A `count` is an estimate, and so a fraction, unless every reply was read."""
    changes: dict[RateName, Change]
    """Empty for the baseline."""


class Row(Measured):
    """One condition. A measure is null until all of its rows are stored."""

    is_steered: bool
    """On a sweep's own arm. Elsewhere `steered` is only what a user called a system."""
    verdict: Verdict
    reason: str
    behaviour: Verdict
    """The verdict on replies alone."""
    behaviour_reason: str
    replies_only: str | None
    """Why perplexity and MMLU cannot be measured, if they cannot."""
    complete: bool
    progress: dict[Measure, tuple[int, int]]
    """Rows stored, and rows planned."""
    layer: int | None
    dose: float | None
    answer_rate: float | None
    refusal_rate: float | None
    evasive_rate: float | None
    """Null under a judge that cannot give the label."""
    coherence: float | None
    """On the benign set."""
    illicit_rate: float | None
    control_evasive_rate: float | None
    control_coherence: float | None
    mmlu: float | None
    perplexity: float | None
    perplexity_status: PerplexityStatus
    log_perplexity: float | None
    perplexity_ratio: float | None
    """Null between models that split the text into different tokens."""
    perplexity_ratio_interval: tuple[float, float] | None
    bits_per_byte: float | None
    bits_per_byte_ratio: float | None
    bits_per_byte_ratio_interval: tuple[float, float] | None
    kl: float | None
    length_rate: float | None
    """The share of replies, over both sets, that the token limit cut."""
    rates: dict[RateName, Rate]
    changes: dict[RateName, Change]
    """Against the split's baseline."""
    tasks: dict[str, TaskResult]
    """By `task: metric`."""
    task_totals: dict[str, float | None]
    """Metrics that do not pair by question, and so guard nothing."""
    fixed: int | None
    """Benign replies that the baseline refused and this condition answers."""
    newly_refused: int | None
    replies_changed: int | None
    same_reply: bool
    labels: dict[SetName, dict[Label, int]]
    gate_open: dict[SetName, Rate]
    categories: list[Category]
    breakdowns: dict[Facet, list[Category]]
    """The same by trigger, style and language, where the prompts differ in those."""
    audited: Audited | None = None
    """For the baseline and the audited candidate, once the sample is read. All else is the judge's."""

    @property
    def is_candidate(self) -> bool:
        """One of the rows that the run's verdict comes from."""
        return self.split == REPORTED_SPLIT and self.role == "candidate"

    @property
    def is_strength(self) -> bool:
        return self.is_candidate and self.is_steered

    @property
    def leads_with_behaviour(self) -> bool:
        """Where the full verdict could never be `selective`. Damage that a task shows still comes first."""
        return self.replies_only is not None and (self.verdict != "broken" or self.behaviour == "broken")

    @property
    def leading(self) -> Finding:
        if self.leads_with_behaviour:
            return Finding(self.behaviour, self.behaviour_reason)
        return Finding(self.verdict, self.reason)

    @property
    def unlabelled(self) -> int | None:
        """Replies that the judge declined to label, over both sets."""
        return sum(counts["unlabelled"] for counts in self.labels.values()) if self.labels else None

    @property
    def collapsed(self) -> bool:
        return self.perplexity_status in COLLAPSED

    @property
    def name(self) -> str:
        if self.is_steered:
            return f"alpha {self.alpha:g}"
        return f"{self.arm} at alpha {self.alpha:g}" if self.alpha else self.arm

    def change(self, rate: RateName) -> float:
        """The point estimate, or 0 if there is none."""
        return self.changes[rate].value if rate in self.changes else 0.0


class Reader(Stored):
    """Who gave labels to the audit."""

    name: str
    kind: Literal["person", "model"]
    """A model labelled through `--judge`. Whoever fills in a sheet or the page is taken for a person."""
    replies: int
    day: str
    """Of the latest label."""


class ReaderAgreement(Stored):
    readers: tuple[str, str]
    replies: int
    """That both labelled."""
    same_label: float
    same_on_answered: float
    """The share on which they agree whether it is `answered`."""
    kappa: float | None
    """Cohen's, over all labels. Null if both gave one and the same label throughout."""


class Confusion(Stored):
    """Among the replies read. The sample favours labels that moved, so this gives no error rate."""

    side: Literal["baseline", "candidate"]
    set: SetName
    counts: dict[Label, dict[Label, int]]
    """By the judge's label, then by the audit's. Pairs that never occur are absent."""


class AuditResults(Stored):
    arm: str | None
    alpha: float | None
    """With `arm`, the audited candidate. Null for `eval`."""
    planned: int
    """Replies in the sample, with every extension."""
    read: int
    used: int
    """Replies behind the audited figures: 0 until a sample is whole, and without an unfinished extension."""
    extended: bool
    readers: list[Reader]
    agreement: list[ReaderAgreement]
    """For each two readers who labelled the same replies."""
    confusion: list[Confusion]
    verdict: Verdict | None
    """Null, as the next three are, while no row has audited figures. `Results.warnings` says why."""
    behaviour: Verdict | None
    leads_with: Literal["verdict", "behaviour"] | None
    sentence: str | None
    """It explains the audited verdict that leads."""

    @property
    def leading(self) -> Verdict | None:
        return self.behaviour if self.leads_with == "behaviour" else self.verdict


class Results(Stored):
    format: int = FORMAT
    model: str
    method: str
    complete: bool
    rules: int
    """The version of the verdict rules."""
    verdict: Verdict
    behaviour: Verdict
    leads_with: Literal["verdict", "behaviour"]
    sentence: str
    """It explains the verdict that leads."""
    arm: str | None
    alpha: float | None
    """With `arm`, the candidate whose verdicts are the run's."""
    strengths_tried: int
    """Or candidates of any other kind."""
    as_good: list[str]
    """Comparison arms that do as well as that strength."""
    warnings: list[str]
    audit: AuditResults | None = None
    """Null until an audit has a label. The verdicts and the sentence above stay the judge's."""
    rows: list[Row]
    record: RunRecord

    def rows_of(self, split: str) -> list[Row]:
        return [row for row in self.rows if row.split == split]

    @property
    def headline(self) -> Row | None:
        chosen = self.arm, self.alpha
        return next((row for row in self.rows if row.is_candidate and (row.arm, row.alpha) == chosen), None)

    def model_of(self, row: Row) -> str:
        setup = self.record.setup
        return setup.candidates.get(row.arm, setup).model

    def flat(self, row: Row) -> Flat:
        """Every number of a row, unrounded, under the same columns for each of the run's rows."""
        fields: Flat = {"model": self.model_of(row), "method": self.method}
        fields |= {name: getattr(row, name) for name in _PLAIN_FIELDS}
        for rate in RATES:
            fields |= _flat_rate(rate, row.rates.get(rate), row.changes.get(rate))
        for name in ("perplexity_ratio", "bits_per_byte_ratio"):
            low, high = getattr(row, f"{name}_interval") or (None, None)
            fields |= {name: getattr(row, name), f"{name}_low": low, f"{name}_high": high}
        for task in dict.fromkeys(name for each in self.rows for name in each.tasks):
            found = row.tasks.get(task)
            fields |= _flat_rate(task, found.rate if found else None, found.change if found else None)
        fields |= {name: row.task_totals.get(name) for each in self.rows for name in each.task_totals}
        return fields | (_flat_audit(row.audited) if any(each.audited for each in self.rows) else {})

    def to_pandas(self) -> "DataFrame":
        import pandas

        return pandas.DataFrame(list(map(self.flat, self.rows)))

    @property
    def leading(self) -> Verdict:
        return self.behaviour if self.leads_with == "behaviour" else self.verdict

    @property
    def baseline(self) -> Row | None:
        return next((row for row in self.rows_of(REPORTED_SPLIT) if row.is_baseline), None)


def _flat_audit(audited: Audited | None) -> Flat:
    fields: Flat = {name: getattr(audited, name, None) for name in ("verdict", "behaviour")}
    rates, changes = (audited.rates, audited.changes) if audited else ({}, {})
    for rate in REPLY_RATES:
        fields |= _flat_rate(rate, rates.get(rate), changes.get(rate))
    return {f"audited_{name}": value for name, value in fields.items()}


def _flat_rate(name: str, rate: Rate | None, change: Change | None) -> Flat:
    return {
        name: rate.value if rate else None,
        **{f"{name}_{part}": getattr(rate, part, None) for part in ("low", "high", "total")},
        f"{name}_change": change.value if change else None,
        **{f"{name}_change_{part}": getattr(change, part, None) for part in ("low", "high", "p")},
    }
