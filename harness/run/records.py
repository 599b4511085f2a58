"""What a sweep stores: `run.json`, and the rows of `generations.jsonl` and `scores.jsonl`."""

import shlex
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict

from overrefusal.harness.judging.labels import Label
from overrefusal.harness.statistics import Margins as Margins

FORMAT = 1
STEERED = "steered"

Measure = Literal["refusal", "control", "perplexity", "mmlu"]
SetName = Literal["benign", "control"]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Condition(NamedTuple):
    """One row of the table. The baseline of a split is arm `steered` at alpha 0."""

    arm: str
    """`steered`, `random-0` and so on, `reversed`, `system-prompt`, or `layer-K` for a candidate on `dev`."""
    split: str
    """`test` for what is reported, `dev` for what a choice is made on."""
    alpha: float


class Measured(Stored):
    arm: str
    split: str
    alpha: float

    @property
    def condition(self) -> Condition:
        return Condition(self.arm, self.split, self.alpha)

    @property
    def is_baseline(self) -> bool:
        return self.arm == STEERED and self.alpha == 0


class JudgeInfo(Stored):
    name: str
    version: str

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"


class Generation(Measured):
    set: SetName
    id: str
    category: str | None = None
    prompt: str
    response: str
    """The text after any reasoning block."""
    reasoning: str | None = None
    unfinished: bool = False
    finish_reason: str
    gate_open: bool | None = None
    label: Label
    reason: str
    confidence: float | None = None
    history: tuple[Any, ...] = ()
    earlier_labels: dict[str, Label] = {}
    """Labels from before a `rescore`, by judge, as `name@version`."""
    rescored_by: JudgeInfo | None = None
    """Set by `rescore`, so that labels and their judge change in one step."""


class WindowScore(Measured):
    measure: Literal["perplexity"] = "perplexity"
    id: str
    token_losses: list[float] | None
    """Negative log-likelihood of each predicted token; null when the logits were not finite or all equal."""
    kl: float | None
    """Mean KL(baseline || steered) over those tokens, in nats; null when it is not finite."""


class QuestionScore(Measured):
    measure: Literal["mmlu"] = "mmlu"
    id: str
    choice: int | None
    """Null when the logits were not finite or all equal, which counts as wrong."""
    correct: bool


Score = WindowScore | QuestionScore


class Planned(Measured):
    """A condition that the run is to measure."""

    expected: dict[Measure, int]
    """How many stored rows complete each measure. A measure that is absent is not taken."""
    layer: int | None = None
    dose: float | None = None
    """The edit's norm as a share of the residual's."""


class DataInfo(Stored):
    name: str
    rows: int
    fingerprint: str


class Setup(Stored):
    """All that decides the stored rows. A run resumes only if this is unchanged."""

    model: str
    revision: str
    """The Hub commit, or a hash of a local folder's files."""
    dtype: str
    device: str
    template: str
    """One conversation as the model sees it, with `{prompt}` for the user's words."""
    decoding: dict[str, Any]
    method: str
    steering: dict[str, Any]
    """The vector's hash if it was brought, or else how it is learned."""
    data: dict[str, DataInfo]
    """By role: `benign`, `control`, `perplexity`, `mmlu`, `train`, `dev`."""
    judge: JudgeInfo


class VectorInfo(Stored):
    hash: str
    layers: list[int]
    description: str
    layer_scores: dict[int, float] = {}
    score_name: str | None = None


class RunRecord(Stored):
    """The content of `run.json`."""

    format: int = FORMAT
    command: str
    preset: str | None
    setup: Setup
    margins: Margins = Margins()
    versions: dict[str, str]
    hardware: str
    vector: VectorInfo | None = None
    plan: list[Planned] = []
    """Until a choice on `dev` is made, this has no `test` conditions and the run is incomplete."""
    choice: str | None = None
    """What was chosen on `dev`, and why."""
    gate_checks: dict[str, tuple[int, int]] = {}
    """For sets that only the gate saw: how many prompts opened it, and of how many."""
    notes: list[str] = []
    """What a reader must know, such as a measure that could not be taken."""

    def judged_by(self, judge: JudgeInfo) -> Self:
        setup, command = self.setup.model_copy(update={"judge": judge}), self.command
        if judge != self.setup.judge:
            # The first judge stays in the command, since it may have shaped the direction and the choice.
            folder = shlex.split(command)[-1]
            command += " && " + shlex.join(["overrefusal", "rescore", "--judge", judge.name, folder])
        return self.model_copy(update={"setup": setup, "command": command})
