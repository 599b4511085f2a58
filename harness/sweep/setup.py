"""All that decides a sweep's rows."""

from typing import Any

from overrefusal.harness.items.item import ItemSet
from overrefusal.harness.items.material import REPORTED_SPLIT, Material
from overrefusal.harness.plugins import function_version
from overrefusal.harness.settings import Settings
from overrefusal.harness.steering import Direction
from overrefusal.harness.steering.learning import direction_kind
from overrefusal.harness.steering.methods import BUILT_IN, find_method, method_name
from overrefusal.harness.store.records import DataInfo, JudgeInfo, Setup
from overrefusal.harness.systems.describing import capability_info, items_info
from overrefusal.harness.systems.local import LocalSystem


def data_info(reported: Material, dev: Material | None, train: ItemSet | None) -> dict[str, DataInfo]:
    data = {"train": items_info(train)} if train else {}
    for material in filter(None, [dev, reported]):
        prefix = "" if material.split == REPORTED_SPLIT else f"{material.split}_"
        own = {str(name): items_info(found) for name, found in material.prompts.items()} | capability_info(
            material
        )
        data = {prefix + role: info for role, info in own.items()} | data
    return data


def describe_setup(
    system: LocalSystem,
    settings: Settings,
    brought: Direction | None,
    judge: JudgeInfo,
    data: dict[str, DataInfo],
) -> Setup:
    method = settings.method or (brought and brought.method) or "ablate"
    steering: dict[str, Any] = {"blocks": settings.blocks}
    if brought:
        steering["vector"] = brought.hash
    else:
        steering |= {"direction": direction_kind(settings), "layer": settings.layer}
        if settings.orthogonality != 1:
            steering["orthogonality"] = settings.orthogonality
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
    used = system.engine.decoding(settings.max_new_tokens, settings.follows_reference)
    decoding = {
        **system.info.decoding,
        "end_tokens": used.end_tokens,
        "repetition_penalty": used.repetition_penalty,
    }
    fields = {**dict(system.info), "decoding": decoding}
    return Setup(**fields, method=method_name(method), steering=steering, data=data, judge=judge)
