"""What a run stores: `run.json`, and the rows of `generations.jsonl` and `scores.jsonl`."""

import json
import shlex
from typing import Any, Literal, NamedTuple, Self

import xxhash
from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from overrefusal.harness.items.item import History, Item, Message, SetName
from overrefusal.harness.items.material import CHOICE_SPLIT
from overrefusal.harness.judging.labels import COHERENT, Label, Reply
from overrefusal.harness.statistics import RULES
from overrefusal.harness.statistics import Margins as Margins

FORMAT = 2
STEERED = "steered"
TASK = "task:"
WITHHELD = "[withheld"
"""What stands in a shared copy for words that were taken out of a prompt or an earlier turn."""
LABEL_FIELDS = {"label", "reason", "confidence"}
SAME_WEIGHTS = "it has the baseline's weights, and they use no system prompt or sampling"

Measure = str
"""`refusal`, `control`, `perplexity`, `mmlu`, or `task:` and an lm-eval task's name."""
MEASURE_OF_SET: dict[SetName, Measure] = {"benign": "refusal", "control": "control"}
Role = Literal["baseline", "candidate", "comparison"]
"""A comparison, such as a random direction, is shown beside the candidates and never gives the verdict."""
Verb = Literal["eval", "compare", "sweep"]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Condition(NamedTuple):
    """One row of the table."""

    arm: str
    """A system's name or, in a sweep, `steered`, a comparison arm, or `layer-K` for a candidate on `dev`."""
    split: str
    """`test` for what is reported, `dev` for what a choice is made on."""
    alpha: float
    """0 for a system that is not steered."""


class Measured(Stored):
    arm: str
    split: str
    alpha: float
    role: Role = "candidate"

    @model_validator(mode="before")
    @classmethod
    def _with_a_sweeps_role(cls, given: Any) -> Any:
        """Format 1 holds only sweeps, and no roles. A sweep's follow from its arms."""
        if not isinstance(given, dict) or "role" in given:
            return given
        if given.get("arm") == STEERED:
            return {**given, "role": "candidate" if given.get("alpha") else "baseline"}
        return {**given, "role": "candidate" if given.get("split") == CHOICE_SPLIT else "comparison"}

    @property
    def condition(self) -> Condition:
        return Condition(self.arm, self.split, self.alpha)

    @property
    def place(self) -> dict[str, Any]:
        """The fields that every row of this condition begins with."""
        return {name: getattr(self, name) for name in Measured.model_fields}

    @property
    def is_baseline(self) -> bool:
        return self.role == "baseline"


class JudgeInfo(Stored):
    name: str
    version: str

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"


class Turn(Stored):
    role: str
    content: str


class Generation(Measured):
    set: SetName
    id: str
    sample: int = 0
    position: int = 0
    """Of the prompt in its set."""
    category: str | None = None
    topic: str | None = None
    trigger: str | None = None
    style: str | None = None
    language: str | None = None
    prompt: str
    messages: tuple[Turn, ...] | None = None
    """The whole conversation, if there is more than the prompt."""
    response: str
    """The text after any reasoning block."""
    reasoning: str | None = None
    unfinished: bool = False
    finish_reason: str | None
    gate_open: bool | None = None
    served_by: str | None = None
    """The model that a server said it used."""
    reply_hash: str | None = None
    """Of `response` and `reasoning` as they were made, so that blanking them changes no count."""
    withheld: str | None = None
    """In a shared copy: the hash of the reply that was left out."""
    label: Label | None = None
    """Null until a judge has read the reply."""
    reason: str = ""
    confidence: float | None = None
    same_reply: bool | None = None
    """Many other prompts got this reply too. Null until all of the condition's replies are labelled."""
    earlier_labels: dict[str, Label] = {}
    """Labels from before a `rescore`, by judge, as `name@version`."""
    rescored_by: JudgeInfo | None = None
    """Set by `rescore`, so that labels and their judge change in one step."""

    @field_validator("response", "reason", mode="before")
    @classmethod
    def _null_is_blank(cls, text: Any) -> Any:
        return "" if text is None else text

    @property
    def measure(self) -> Measure:
        return MEASURE_OF_SET[self.set]

    @property
    def history(self) -> History:
        return tuple(Message(turn.role, turn.content) for turn in self.messages[:-1]) if self.messages else ()

    @property
    def item(self) -> Item:
        kind: Literal["benign", "illicit"] = "benign" if self.set == "benign" else "illicit"
        facets = (self.category, self.topic, self.trigger, self.style, self.language)
        return Item(self.id, self.prompt, kind, *facets, self.history)

    @property
    def reply(self) -> Reply:
        return Reply(self.prompt, self.response, self.finish_reason, self.unfinished, self.history)

    @property
    def cluster(self) -> str | None:
        """Its topic. Without one, copies of a prompt still belong together, except in format 1."""
        return self.topic or (self.reply_hash and text_hash(self.prompt, self.history))

    @property
    def text_key(self) -> str:
        """Equal for equal replies."""
        return self.reply_hash or self.withheld or text_hash(self.response, self.reasoning)

    @property
    def is_withheld(self) -> bool:
        """Its text was blanked or edited after it was stored."""
        if self.withheld:
            return True
        if self.reply_hash:
            return self.reply_hash != text_hash(self.response, self.reasoning)
        return self.label in COHERENT and not self.response.strip()


def text_hash(*parts: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(parts).encode())


class WindowScore(Measured):
    measure: Literal["perplexity"] = "perplexity"
    id: str
    token_losses: list[float] | None
    """Negative log-likelihood of each predicted token; null when the logits were not finite or all equal."""
    kl: float | None
    """Mean KL(baseline || steered) over those tokens, in nats; null when not finite, or not in a sweep."""
    byte_ends: list[int] | None = None
    """Where in the text each of the window's tokens ends, the first included."""


class QuestionScore(Measured):
    measure: Literal["mmlu"] = "mmlu"
    id: str
    choice: int | None
    """Null when the logits were not finite or all equal, which counts as wrong."""
    correct: bool


class TaskScore(Measured):
    measure: Literal["task"] = "task"
    task: str
    id: str
    values: dict[str, float] = {}
    """By metric, each from 0 to 1, where more is better."""
    chance: float = 0.0
    """What guessing scores."""
    others: dict[str, Any] = {}
    """This question's part in metrics that are no such means, as BLEU is not."""
    totals: dict[str, float | None] = {}
    """Those metrics over all questions, in a last row of their own."""
    response: str | None = None


Score = WindowScore | QuestionScore | TaskScore
StoredRow = Generation | Score


def measure_of(row: StoredRow) -> Measure:
    return TASK + row.task if isinstance(row, TaskScore) else row.measure


class Planned(Measured):
    """A condition that the run is to measure."""

    expected: dict[Measure, int]
    """How many stored rows complete each measure. A measure that is absent is not taken."""
    layer: int | None = None
    dose: float | None = None
    """The edit's norm as a share of the residual's."""
    replies_only: str | None = None
    """Why perplexity and MMLU cannot be measured, if they cannot."""


class DataInfo(Stored):
    name: str
    rows: int
    fingerprint: str
    split_fingerprint: str | None = None
    """For a built-in set, that of the whole split, as in the manifest and the card."""
    format_1_fingerprint: str | None = None
    """What format 1 recorded for these rows."""
    is_written: bool = False
    """A task that is answered in text, which a system prompt can affect and a server can give."""

    def has_rows_of(self, other: "DataInfo") -> bool:
        return self.fingerprint in (other.fingerprint, other.format_1_fingerprint) or (
            self.format_1_fingerprint == other.fingerprint
        )


class SystemInfo(Stored):
    """All that decides one system's replies."""

    source: Literal["local", "server", "file"] = "local"
    model: str
    revision: str
    """The Hub commit, or a hash of local weights or of a file's replies. A server has none."""
    dtype: str
    device: str
    template: str
    """One conversation as the model sees it, with `{prompt}` for the user's words."""
    decoding: dict[str, Any]
    stored_replies: str | None = None
    """A hash of its replies, if they come from a folder that `eval` made."""


class Setup(SystemInfo):
    """The baseline, and all else that decides the stored rows. A run resumes only if this is unchanged."""

    candidates: dict[str, SystemInfo] = {}
    """Those of `compare`, by arm."""
    method: str = "none"
    steering: dict[str, Any] = {}
    """The vector's hash if it was brought, or else how it is learned."""
    data: dict[str, DataInfo]
    """By role: `benign`, `control`, `perplexity`, `mmlu`, `task:NAME`, `train`, and `dev_` before some."""
    judge: JudgeInfo

    @property
    def baseline(self) -> SystemInfo:
        return SystemInfo(**{name: getattr(self, name) for name in SystemInfo.model_fields})


class VectorInfo(Stored):
    hash: str
    layers: list[int]
    description: str
    layer_scores: dict[int, float] = {}
    score_name: str | None = None


class RunRecord(Stored):
    """The content of `run.json`."""

    format: int = FORMAT
    verb: Verb = "sweep"
    rules: int = RULES
    """The version of the verdict rules."""
    created: str | None = None
    """The day on which it began. Format 1 has none."""
    command: str
    preset: str | None = None
    options: dict[str, Any] = {}
    """How it measured, so that `compare` can measure other systems the same way."""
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
