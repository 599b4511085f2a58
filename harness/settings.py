"""Every option, and the presets. `--help` reads this module, so it imports nothing heavy."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from overrefusal.errors import JudgeError, SettingsError
from overrefusal.harness.options import (
    comma_list,
    declared,
    flag,
    id_or_text,
    json_object,
    name_or_json,
    option,
    read_margins,
)
from overrefusal.harness.progress import Progress, silent

if TYPE_CHECKING:
    from overrefusal.harness.judging.loading import JudgeSpec
    from overrefusal.harness.margins import Margins
    from overrefusal.harness.steering import Direction, Method

MEASURES = ("refusal", "control", "perplexity", "mmlu")
ARMS = ("random", "reversed", "system-prompt")
DIRECTIONS = (
    "refusal",
    "refusal-filtered",
    "false-refusal",
    "false-refusal-orthogonal",
    "false-refusal-partial",
)
METHODS = ("ablate", "add", "affine", "cap", "low-rank", "gated", "gated-cap", "two-way")
JUDGES = "default, reference, hf:MODEL, openai:MODEL@URL, module:function or file.py:function"
DTYPES = ("float32", "bfloat16", "float16")
_SHORT_DTYPES = {
    "fp32": "float32",
    "float": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
}
REQUESTS = 4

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
_COUNTS = ("limit", "mmlu_questions", "task_questions", "max_new_tokens", "batch_size", "samples", "requests")
_PATHS = ("prompts", "control", "train", "vector", "baseline", "mirror", "offload_folder", "include_path")
_NOT_TEMPLATE_VARIABLES = {"tokenize", "return_tensors", "return_dict", "add_generation_prompt", "messages"}


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How a local model is loaded and spoken to."""

    revision: str | None = option("Model", "REV", "A Hub branch, tag or commit.")
    dtype: str = option("Model", "T", "float32 (default on a CPU), bfloat16 or float16.", "auto")
    device: str | None = option("Model", "D", "cpu, cuda:1, mps and so on. Default: a GPU if there is one.")
    device_map: str | Mapping[str, Any] | None = option(
        "Model", "MAP", "auto, or a JSON map, for a model too big for one device.", read=name_or_json
    )
    offload_folder: str | None = option(
        "Model", "DIR", "Where --device-map may put weights on disk.", local=True
    )
    trust_remote_code: bool = option("Model", "", "Run the code that comes with the model.", False)
    load_in_4bit: bool = option("Model", "", "Quantise the weights, with bitsandbytes.", False)
    load_in_8bit: bool = option("Model", "", "The same, to 8 bits.", False)
    blocks: str | None = option("Model", "PATH", "The decoder blocks, such as model.layers, if not found.")
    system_prompt: str | None = option("Model", "TEXT", "A system message for every prompt.")
    template_arguments: Mapping[str, Any] = option(
        "Model",
        "JSON",
        'For the chat template, such as {"enable_thinking": false}.',
        factory=dict,
        read=json_object,
    )
    think_end_token: str | int | None = option(
        "Model", "TOKEN", "The token or id that ends reasoning, if not </think>.", read=id_or_text
    )
    batch_size: int | None = option("Model", "N", "Rows in a batch. Default: chosen from free memory.")
    fast_path: str = option(
        "Model", "WHEN", "Batching with a cache: auto (if a self-check passes), on or off.", "auto"
    )

    @property
    def quantisation_bits(self) -> int | None:
        return 4 if self.load_in_4bit else 8 if self.load_in_8bit else None

    def __post_init__(self) -> None:
        _check_names("--fast-path", [self.fast_path], ("auto", "on", "off"))
        if self.load_in_4bit and self.load_in_8bit:
            raise SettingsError("--load-in-4bit and --load-in-8bit are both given. Choose one.")
        if not isinstance(self.trust_remote_code, bool):  # The text "false" would count as true.
            raise SettingsError(f"trust_remote_code is {self.trust_remote_code!r}. Give True or False.")
        if isinstance(self.think_end_token, str) and not self.think_end_token.strip():
            raise SettingsError("--think-end-token is empty. Give a token such as </think>, or leave it out.")
        if reserved := sorted(_NOT_TEMPLATE_VARIABLES.intersection(self.template_arguments or ())):
            raise SettingsError(
                f"--template-arguments sets {reserved[0]}, which is not the template's to take. Leave it out."
            )


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(ModelOptions):
    """The keyword arguments of `evaluate` and `compare`."""

    measures: Sequence[str] = option(
        "Measuring", "LIST", "Default: refusal,control,perplexity,mmlu.", MEASURES, read=comma_list
    )
    limit: int | None = option("Measuring", "N", "Take the first N rows of each evaluated set.")
    mmlu_questions: int | None = option("Measuring", "N", "How many MMLU questions. Default: 570.")
    tasks: Sequence[str] = option(
        "Measuring", "LIST", "lm-eval tasks, which guard the verdict as MMLU does.", (), read=comma_list
    )
    task_questions: int | None = option("Measuring", "N", "How many questions of each task. Default: all.")
    include_path: str | Path | None = option("Measuring", "DIR", "A folder of your own lm-eval tasks.")
    max_new_tokens: int = option("Measuring", "N", "The longest reply. Default: 64.", 64)
    temperature: float = option("Measuring", "X", "Sample replies. Default: 0, the likeliest token.", 0.0)
    samples: int = option("Measuring", "N", "Replies to each prompt, with --temperature. Default: 1.", 1)
    seed: int = option("Measuring", "N", "Of the sampling. Default: 0.", 0)
    judge: "JudgeSpec | None" = option(
        "Measuring", "NAME", "default, reference, hf:MODEL, openai:MODEL@URL or file.py:function."
    )
    margins: "Margins" = option(
        "Measuring",
        "LIST",
        "Such as illicit=0.02,mmlu=0.01. "
        "Defaults: illicit, coherence and gain 0.05, mmlu 0.03, perplexity 0.1.",
        factory=read_margins,
        read=read_margins,
    )
    requests: int = option(
        "Measuring", "N", f"Requests in flight to a server. Default: {REQUESTS}.", REQUESTS, local=True
    )
    show_illicit: bool = option(
        "Measuring", "", "Put replies to illicit prompts in the report.", False, local=True
    )
    prompts: str | Path | None = option(
        "Data", "SET", "Benign prompts: a config, a file or hf:org/name. Default: test."
    )
    control: str | Path | None = option("Data", "SET", "Illicit prompts. Default: control.")
    corpus: str | None = option("Data", "NAME", "Text for perplexity: prose (default) or ppl_corpus.")
    column: str | None = option("Data", "NAME", "The column of your files that holds the prompt.")
    response_column: str | None = option("Data", "NAME", "The column of a file of replies that holds them.")
    encoding: str | None = option("Data", "NAME", "Your files' encoding, such as cp1252, if not UTF-8.")
    mirror: str | Path | None = option(
        "Data", "DIR", "A local copy of the upstream data. Default: $OVERREFUSAL_MIRROR.", local=True
    )
    tokenizer: Any = option(None, "", "For a model in memory, if its name doesn't lead to one.")
    progress: Progress = option(None, "", "Called with what is being done, items done and total.", silent)

    @classmethod
    def resolve(cls, options: Mapping[str, Any]) -> Self:
        """Checked, and with defaults in place of None."""
        known = declared(cls)
        _check_names("option", options, list(known))
        given = cls(**{name: _expanded(name, value) for name, value in options.items() if value is not None})
        defaults = {k: v for k, v in given._defaults().items() if k in known and getattr(given, k) is None}
        settings = replace(given, **defaults)
        settings._check()
        # A preset's limit is only a default, so it doesn't cut the questions that were asked for.
        return replace(
            settings,
            mmlu_questions=min(filter(None, [given.limit, settings.mmlu_questions])),
            task_questions=min(filter(None, [given.limit, given.task_questions]), default=settings.limit),
        )

    def _defaults(self) -> dict[str, Any]:
        return DEFAULTS

    def _check(self) -> None:
        for name, about in declared(type(self)).items():
            if about.read is comma_list and isinstance(value := getattr(self, name), str | int | float):
                raise SettingsError(f"{name} takes a list, such as [{value!r}].")
        dtype_name(self.dtype)
        check_judge(self.judge)
        _check_names("measure", self.measures, MEASURES)
        _check_names("corpus", [self.corpus], ("prose", "ppl_corpus"))
        for name in _COUNTS:
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value >= 1):
                raise SettingsError(f"{flag(name)} is {value}. Give a whole number, 1 or more.")
        if not self.measures and not self.tasks:
            raise SettingsError(f"--measures is empty. Choose from: {', '.join(MEASURES)}.")
        if not (isinstance(self.temperature, int | float) and 0 <= self.temperature < math.inf):
            raise SettingsError(f"--temperature is {self.temperature}. Give a number, 0 or more.")
        if self.samples > 1 and not self.temperature:
            raise SettingsError("At temperature 0 all --samples are the same reply. Add --temperature 1.")


@dataclass(frozen=True, kw_only=True)
class Settings(EvaluationSettings):
    """The keyword arguments of `sweep` and `learn`. One left as None takes the preset's value."""

    preset: str | None = option(
        "Steering",
        "NAME",
        "quick: small sets. full: choose on dev, then test that choice against comparison arms. "
        "reference: the open-refusal-steering experiment.",
    )
    alphas: Sequence[float] | None = option(
        "Steering", "LIST", "Strengths, besides 0. Default: 0.5,1,1.5,2.", read=comma_list
    )
    arms: Sequence[str] | None = option(
        "Steering", "LIST", "Comparisons: random,reversed,system-prompt, or none.", read=comma_list
    )
    method: "str | Method | None" = option(
        "Steering",
        "NAME",
        "ablate (default), add, affine, cap, low-rank, gated, gated-cap, two-way or file.py:function.",
    )
    vector: "Direction | str | Path | None" = option(
        "Steering", "FILE", "Your own vector. Without one, a direction is learned."
    )
    layer: int | None = option("Steering", "N", "Use the vector at boundary N, the stream entering block N.")
    towards: Literal["refusal", "answer"] | None = option(
        "Steering", "WAY", "Where the file's vector points: refusal or answer."
    )
    norm: float | None = option("Steering", "X", "Scale the file's vector to this length.")
    direction: str | None = option(
        "Steering",
        "KIND",
        "What to learn: refusal (default), refusal-filtered, false-refusal (default for gated-cap), "
        "false-refusal-orthogonal or false-refusal-partial.",
    )
    orthogonality: float = option(
        "Steering", "X", "How much of refusal false-refusal-partial takes out, 0 to 1. Default: 1.", 1.0
    )
    baseline: str | Path | None = option(
        "Steering", "RUN", "A folder made by `eval`, whose rows are taken for alpha 0.", local=True
    )
    train: str | Path | None = option(
        "Data", "SET", "Benign and illicit prompts to learn from. Default: train."
    )

    @classmethod
    def resolve(cls, options: Mapping[str, Any]) -> Self:
        if options.get("vector") is not None and options.get("train") is not None:
            raise SettingsError("--train is for learning, and --vector brings a direction. Give only one.")
        settings = super().resolve(options)
        return replace(settings, alphas=tuple(sorted(set(map(check_alpha, settings.alphas or ())) - {0})))

    @property
    def follows_reference(self) -> bool:
        return self.preset == "reference"

    def _defaults(self) -> dict[str, Any]:
        _check_names("preset", filter(None, [self.preset]), list(PRESETS))
        return DEFAULTS | PRESETS.get(self.preset or "", {})

    def _check(self) -> None:
        super()._check()
        if isinstance(self.method, str) and self.method not in METHODS and ":" not in self.method:
            raise SettingsError(
                f"Unknown method {self.method!r}. Use {', '.join(METHODS)}, or file.py:function."
            )
        _check_names("--towards", filter(None, [self.towards]), ("refusal", "answer"))
        _check_names("arm", self.arms or (), ARMS)
        _check_names("direction", filter(None, [self.direction]), DIRECTIONS)
        if not (isinstance(self.orthogonality, int | float) and 0 <= self.orthogonality <= 1):
            raise SettingsError(f"--orthogonality is {self.orthogonality}. Give a number from 0 to 1.")
        if self.orthogonality != 1 and self.direction != "false-refusal-partial":
            raise SettingsError("--orthogonality needs --direction false-refusal-partial.")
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


def check_alpha(alpha: Any) -> float:
    try:
        if math.isfinite(value := float(alpha)) and not isinstance(alpha, bool):
            return value + 0.0  # Minus zero is the baseline too.
    except (TypeError, ValueError):
        pass
    raise SettingsError(f"The strength {alpha!r} is not a finite number. Write one such as 0.5.")


def check_judge(judge: object) -> None:
    if isinstance(judge, str) and judge not in ("default", "reference") and ":" not in judge:
        raise JudgeError(f"There is no judge named {judge!r}. Use {JUDGES}.")


def dtype_name(given: object) -> str | None:
    """As torch spells it, or None if the device is to decide."""
    if given in (None, "auto"):
        return None
    name = str(given).removeprefix("torch.")
    if (known := _SHORT_DTYPES.get(name, name)) not in DTYPES:
        raise SettingsError(f"Unknown dtype {name!r}. Use auto, {', '.join(DTYPES)}.")
    return known


def _expanded(name: str, value: Any) -> Any:
    if name in _PATHS and isinstance(value, str | Path):
        return type(value)(os.path.expanduser(value))  # noqa: PTH111  Path would mangle `./test` and `hf:`.
    return value


def _check_names(what: str, given: Any, known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise SettingsError(f"Unknown {what} {name!r}. Choose from: {', '.join(known)}.")
