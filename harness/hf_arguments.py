"""Checking the `--model_args` of `steered-hf`, which lm-eval parses loosely."""

import difflib
import inspect
import logging
from collections.abc import Mapping
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM

from overrefusal.errors import SettingsError
from overrefusal.harness.model.loading import choose_device

log = logging.getLogger(__name__)

FOR_TASKS = ("prompts", "control", "column", "encoding", "judge", "mirror")
"""lm-eval hands the same arguments to the model and to the tasks."""
FOR_TRANSFORMERS = (
    "attn_implementation",
    "bnb_4bit_compute_dtype",
    "bnb_4bit_quant_type",
    "bnb_4bit_use_double_quant",
    "cache_dir",
    "device_map",
    "experts_implementation",
    "force_download",
    "load_in_4bit",
    "load_in_8bit",
    "local_files_only",
    "low_cpu_mem_usage",
    "token",
    "use_kernels",
    "use_safetensors",
    "variant",
)


def for_hf(arguments: Mapping[str, Any], own: list[str]) -> dict[str, Any]:
    """Refuse unknown names, since one that matches a config field would silently change the model."""
    known = [*inspect.signature(HFLM.__init__).parameters, *FOR_TRANSFORMERS, *FOR_TASKS, *own]
    for name in arguments:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            raise SettingsError(
                f"steered-hf takes no argument {name!r}. "
                + (f"Did you mean {close[0]!r}? " if close else "")
                + "lm-eval splits --model_args at every comma; give JSON if a value holds one, "
                "and put any change to the model's config in config_overrides."
            )
    return {name: value for name, value in arguments.items() if name not in FOR_TASKS}


def device_for(name: str | None) -> torch.device:
    # lm-eval's command passes cuda:0 whether or not anyone asked for it.
    if name in ("cuda", "cuda:0"):
        if not torch.cuda.is_available():
            log.info("There is no GPU, so the model runs on the CPU.")
        return choose_device(None)
    return choose_device(name)


def whole_number(name: str, value: Any) -> int | None:
    """lm-eval turns some integers into floats."""
    if value is None or (isinstance(value, int | float) and not isinstance(value, bool) and value % 1 == 0):
        return None if value is None else int(value)
    raise SettingsError(f"{name}={value} is not a whole number. Write one such as {name}=12.")
