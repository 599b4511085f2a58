"""Where a run was made, and the command that repeats it."""

import json
import os
import platform
import shlex
from collections.abc import Mapping, Sequence
from datetime import date
from importlib.metadata import version
from typing import Any

from overrefusal.harness.options import as_flags
from overrefusal.harness.settings import EvaluationSettings
from overrefusal.harness.store.records import RunRecord, Setup, Verb

LIBRARIES = ("overrefusal", "torch", "transformers", "tokenizers", "accelerate", "lm_eval", "scipy", "numpy")
INHERITED = (
    *("measures", "limit", "mmlu_questions", "tasks", "task_questions", "include_path", "corpus"),
    *("max_new_tokens", "temperature", "samples", "seed", "template_arguments", "think_end_token"),
)
"""The options that `compare` takes from a folder made by `eval`, for the systems that it has to run."""


def new_record(verb: Verb, command: str, setup: Setup, settings: EvaluationSettings) -> RunRecord:
    options = {name: value for name in INHERITED if (value := getattr(settings, name)) is not None}
    return RunRecord(
        verb=verb,
        created=date.today().isoformat(),
        command=command,
        preset=getattr(settings, "preset", None),
        options=json.loads(json.dumps(options, default=str)),
        setup=setup,
        margins=settings.margins,
        versions={"python": platform.python_version()} | {name: version(name) for name in LIBRARIES},
        hardware=_hardware({each.device for each in (setup, *setup.candidates.values())}),
    )


def command(
    verb: Verb,
    systems: Sequence[str],
    settings: type[EvaluationSettings],
    options: Mapping[str, Any],
    setup: Setup,
    out: str,
) -> str:
    """What exists only in Python, such as a lambda, is shown in angle brackets."""
    pinned = dict(options)
    if isinstance(options.get("judge"), str) and options["judge"].startswith("openai:"):
        pinned["judge"] = setup.judge.name  # Without any secret in its address.
    revision = setup.revision.partition("+")[0]  # An adapter's is followed by its base model's.
    if verb != "compare":
        is_commit = setup.source == "local" and not setup.stored_replies and ":" not in revision
        pinned["revision"] = revision if is_commit else None
    # Even a default value matters where it overrides a stored folder's.
    always = () if verb == "sweep" else INHERITED
    return shlex.join(["overrefusal", verb, *systems, *as_flags(settings, pinned, always), "--out", out])


def _hardware(devices: set[str]) -> str:
    cores = f"{os.cpu_count()} CPU cores, {platform.machine()}"
    if devices <= {"server", "file"}:
        return cores
    import torch

    if "cuda" in devices and torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return f"{cores}, {torch.backends.cpu.get_cpu_capability()}"
