"""Checking the `--model_args` of `steered-hf`, which lm-eval parses loosely."""

import difflib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from lm_eval.models.huggingface import HFLM

from overrefusal.errors import SettingsError
from overrefusal.harness.settings import Settings, check_alpha
from overrefusal.harness.steering.methods import find_method

FOR_STEERING = ("vector", "method", "layer", "towards", "norm", "direction", "orthogonality", "train")
FOR_TASKS = ("prompts", "control", "column", "encoding", "judge", "mirror")
"""lm-eval hands the same arguments to the model and to the tasks."""
FOR_SETTINGS = (
    *FOR_STEERING,
    *FOR_TASKS,
    "blocks",
    "system_prompt",
    "load_in_4bit",
    "load_in_8bit",
    "fast_path",
)
FOR_BOTH = ("revision", "trust_remote_code", "think_end_token")
FOR_HF = (
    *(name for name in inspect.signature(HFLM.__init__).parameters if name not in ("self", "kwargs")),
    "attn_implementation",
    "bnb_4bit_compute_dtype",
    "bnb_4bit_quant_type",
    "bnb_4bit_use_double_quant",
    "cache_dir",
    "device_map",
    "experts_implementation",
    "force_download",
    "local_files_only",
    "low_cpu_mem_usage",
    "token",
    "use_kernels",
    "use_safetensors",
    "variant",
)
KNOWN = (*FOR_SETTINGS, *FOR_HF, "alpha", "config_overrides")
WHOLE_NUMBERS = ("layer", "max_length", "prefix_token_id")
TEXTS = ("vector", "train", "column", "encoding", "mirror", "system_prompt", "revision")


@dataclass(frozen=True)
class Arguments:
    alpha: float
    settings: Settings
    hf: dict[str, Any]

    @classmethod
    def read(cls, arguments: Mapping[str, Any]) -> Self:
        for name in arguments:
            _check_name(name)
        given = {name: _typed(name, value) for name, value in arguments.items() if value is not None}
        steers = "vector" in given or "method" in given
        if not steers and "alpha" not in given and (idle := [name for name in FOR_STEERING if name in given]):
            raise SettingsError(f"{idle[0]}= alone steers nothing. Add vector=FILE, or alpha=1 to learn one.")
        options = {name: given[name] for name in (*FOR_SETTINGS, *FOR_BOTH) if name in given}
        settings = Settings.resolve(options | {"template_arguments": given.get("chat_template_args")})
        find_method(settings.method or "ablate")
        hf = {name: given[name] for name in FOR_HF if name in given} | given.get("config_overrides", {})
        return cls(check_alpha(given.get("alpha", float(steers))), settings, hf)


def whole_number(name: str, value: Any) -> int:
    if not _is_number(value) or value % 1:
        raise SettingsError(f"{name}={value} is not a whole number. Write one such as {name}=12.")
    return int(value)


def _check_name(name: str) -> None:
    # Passed on, a name that matches a config field would silently change the model.
    if name not in KNOWN:
        close = difflib.get_close_matches(name, KNOWN, 1)
        raise SettingsError(
            f"steered-hf takes no argument {name!r}. "
            + (f"Did you mean {close[0]!r}? " if close else "")
            + "lm-eval splits --model_args at every comma; give JSON if a value holds one, "
            "and put any change to the model's config in config_overrides."
        )


def _typed(name: str, value: Any) -> Any:
    if name in WHOLE_NUMBERS:
        return whole_number(name, value)
    if name == "norm" and not _is_number(value):
        raise SettingsError(f"norm={value} is not a number. Write one such as norm=8.")
    if name in ("config_overrides", "chat_template_args") and not isinstance(value, dict):
        raise SettingsError(f'{name} is a mapping. Give --model_args as JSON: {{"{name}": {{}}}}.')
    return str(value) if name in TEXTS and _is_number(value) else value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
