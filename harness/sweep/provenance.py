"""Recording all that decides a run's numbers, and the command that repeats it."""

import os
import platform
import shlex
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import torch

from overrefusal.harness.judging import Judge
from overrefusal.harness.model.generation import Decoding
from overrefusal.harness.model.loading import Loaded
from overrefusal.harness.options import as_flags
from overrefusal.harness.plugins import function_version
from overrefusal.harness.run.records import DataInfo, JudgeInfo, Setup, VectorInfo
from overrefusal.harness.settings import Settings
from overrefusal.harness.steering import Direction
from overrefusal.harness.steering.methods import BUILT_IN, find_method, method_name
from overrefusal.harness.sweep.training import direction_kind

LIBRARIES = ("overrefusal", "torch", "transformers", "tokenizers", "accelerate", "lm_eval", "scipy", "numpy")


def describe_setup(
    loaded: Loaded,
    settings: Settings,
    brought: Direction | None,
    decoding: Decoding,
    judge: Judge,
    data: dict[str, DataInfo],
) -> Setup:
    method = settings.method or (brought and brought.method) or "ablate"
    steering: dict[str, Any] = {"blocks": settings.blocks}
    if brought:
        steering["vector"] = brought.hash
    else:
        steering |= {"direction": direction_kind(settings), "layer": settings.layer}
        steering["last_boundary_normalised"] = settings.follows_reference
    if (function := find_method(method)) not in BUILT_IN.values():
        steering["method_version"] = function_version(function)
    if settings.preset == "full":
        # Another choice would be a second look at `test`.
        steering["chosen_on_dev"] = {
            "alphas": settings.alphas,
            "margins": settings.margins.model_dump(),
            "layer": settings.layer,
        }
    network = loaded.engine.network
    return Setup(
        model=loaded.name,
        revision=loaded.revision,
        dtype=str(network.dtype).removeprefix("torch."),
        device=network.device.type,
        template=loaded.engine.chat.template,
        decoding={"strategy": "greedy", **vars(decoding), "think_end_token": settings.think_end_token},
        method=method_name(method),
        steering=steering,
        data=data,
        judge=JudgeInfo(name=judge.name, version=judge.version),
    )


def vector_info(direction: Direction) -> VectorInfo:
    return VectorInfo(
        hash=direction.hash,
        layers=list(direction.layers),
        description=direction.describe(),
        layer_scores=dict(direction.scores),
        score_name=direction.source.get("score"),
    )


def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{os.cpu_count()} CPU cores, {platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"


def command(loaded: Loaded, options: Mapping[str, Any], out: str) -> str:
    """What exists only in Python, such as a lambda, is shown in angle brackets."""
    words = ["overrefusal", "sweep", loaded.name]
    revision = loaded.revision.partition("+")[0]  # An adapter's is followed by its base model's.
    if ":" not in revision:
        words += ["--revision", revision]
    return shlex.join([*words, *as_flags(Settings, {**options, "revision": None}), "--out", out])
