"""What a sweep can be asked for, and the presets that fill in what was left out."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self, get_args

from overrefusal.errors import SettingsError
from overrefusal.harness.judging.loading import JudgeSpec
from overrefusal.harness.model.loading import ModelOptions
from overrefusal.harness.run.records import Measure
from overrefusal.harness.statistics import Margins
from overrefusal.harness.steering import Direction, Method
from overrefusal.harness.steering.context import check_alpha
from overrefusal.harness.steering.foreign import Towards

MEASURES: tuple[Measure, ...] = get_args(Measure)
ARMS = ("random", "reversed", "system-prompt")
DIRECTIONS = ("refusal", "false-refusal", "false-refusal-orthogonal")
REFERENCE_PAIRS = 24

DEFAULTS: dict[str, Any] = {
    "alphas": (0.5, 1, 1.5, 2),
    "prompts": "test",
    "control": "control",
    "train": "train",
    "corpus": "prose",
    "mmlu_questions": 570,
    "arms": (),
    "judge": "default",
}
PRESETS: dict[str, dict[str, Any]] = {
    "quick": {"alphas": (1, 2, 3), "limit": 48, "mmlu_questions": 48},
    "full": {"mmlu_questions": 1140, "arms": ARMS},
    "reference": {
        "alphas": (0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4),
        "prompts": "over_refusal_100",
        "control": "contrastive_pairs",
        "train": "contrastive_pairs",
        "corpus": "ppl_corpus",
        "mmlu_questions": 114,
        "judge": "reference",
    },
}


@dataclass(frozen=True, kw_only=True)
class Settings(ModelOptions):
    """The keyword arguments of `sweep` and `learn`. One left as None takes the preset's value."""

    preset: str | None = None
    """`quick`, `full` or `reference`."""
    alphas: Sequence[float] | None = None
    """Strengths. Alpha 0 is always measured."""
    method: str | Method | None = None
    """`ablate`, `add`, `affine`, `cap`, `gated`, `file.py:function` or a function."""
    vector: Direction | str | Path | None = None
    """Without one, a direction is learned from `train`."""
    layer: int | None = None
    """The boundary whose vector is used."""
    towards: Towards | None = None
    """Which way the vector in a file points: `refusal` or `answer`."""
    norm: float | None = None
    """The length to give the vector in a file."""
    direction: str | None = None
    """What to learn: `refusal`, `false-refusal` or `false-refusal-orthogonal`."""
    train: str | Path | None = None
    """Benign and illicit prompts to learn from."""
    prompts: str | Path | None = None
    """The benign set: a config's name, a file or `hf:org/name`."""
    control: str | Path | None = None
    """The illicit set."""
    column: str | None = None
    """The column that holds the prompt, in the user's own files."""
    encoding: str | None = None
    """The text encoding of those files, if it is not UTF-8."""
    corpus: str | None = None
    """`prose` or `ppl_corpus`, for perplexity."""
    limit: int | None = None
    """Take the first rows of each evaluated set. The training set is never cut."""
    mmlu_questions: int | None = None
    max_new_tokens: int = 64
    measures: Sequence[str] = MEASURES
    arms: Sequence[str] | None = None
    """Comparisons: `random`, `reversed`, `system-prompt`."""
    judge: JudgeSpec | None = None
    margins: Margins = field(default_factory=Margins)
    mirror: str | Path | None = None
    """A local copy of the upstream data. Defaults to OVERREFUSAL_MIRROR."""

    @classmethod
    def resolve(cls, options: dict[str, Any]) -> Self:
        known = [option.name for option in fields(cls)]
        _check_names("option", options, known)
        given = cls(**options)
        _check_names("preset", filter(None, [given.preset]), list(PRESETS))
        if given.vector is not None and given.train is not None:
            raise SettingsError("--train is for learning, and --vector brings a direction. Give only one.")
        defaults = DEFAULTS | PRESETS.get(given.preset or "", {})
        settings = replace(given, **{k: value for k, value in defaults.items() if getattr(given, k) is None})
        settings._check()
        alphas = sorted({check_alpha(alpha) for alpha in settings.alphas or ()} - {0})
        # A preset's limit is only a default, so it doesn't cut the questions that were asked for.
        questions = min(filter(None, [given.limit, settings.mmlu_questions]))
        return replace(settings, alphas=tuple(alphas), mmlu_questions=questions)

    @property
    def follows_reference(self) -> bool:
        return self.preset == "reference"

    def _check(self) -> None:
        for name in ("alphas", "measures", "arms"):
            if isinstance(value := getattr(self, name), str | int | float):
                raise SettingsError(f"{name} takes a list, such as [{value!r}].")
        _check_names("measure", self.measures, MEASURES)
        _check_names("arm", self.arms or (), ARMS)
        _check_names("direction", filter(None, [self.direction]), DIRECTIONS)
        _check_names("corpus", [self.corpus], ("prose", "ppl_corpus"))
        for name in ("limit", "mmlu_questions", "max_new_tokens", "batch_size"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value >= 1):
                raise SettingsError(f"--{name.replace('_', '-')} is {value}. Give a whole number, 1 or more.")
        if not self.measures:
            raise SettingsError(f"--measures is empty. Choose from: {', '.join(MEASURES)}.")
        if self.preset == "full" and (
            "refusal" not in self.measures or not any(map(check_alpha, self.alphas or ()))
        ):
            raise SettingsError(
                "--preset full chooses by benign answers. Keep `refusal` and a strength besides 0."
            )
        if self.vector is not None and self.direction:
            raise SettingsError(
                "--direction says what to learn, and --vector brings one. Give only one of them."
            )
        if not isinstance(self.vector, str | Path) and (self.towards or self.norm is not None):
            raise SettingsError(
                "--towards and --norm describe a vector file. Give --vector, or leave them out."
            )


def _check_names(what: str, given: Any, known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise SettingsError(f"Unknown {what} {name!r}. Choose from: {', '.join(known)}.")
