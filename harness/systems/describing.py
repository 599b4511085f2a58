"""How a run's record names its data and its decoding."""

from typing import Any

from overrefusal.harness.items.item import ItemSet
from overrefusal.harness.items.material import Material
from overrefusal.harness.settings import EvaluationSettings
from overrefusal.harness.store.records import TASK, DataInfo, Measure
from overrefusal.manifest import Split, fingerprint


def decoding_info(settings: EvaluationSettings) -> dict[str, Any]:
    fields: dict[str, Any] = {"strategy": "greedy", "max_new_tokens": settings.max_new_tokens}
    if settings.temperature:
        sampling = {name: getattr(settings, name) for name in ("temperature", "samples", "seed")}
        fields |= {"strategy": "sampling", **sampling}
    return fields


def items_info(found: ItemSet) -> DataInfo:
    rows = [{"id": i.id, "text": i.prompt, "kind": i.kind, "category": i.category} for i in found.items]
    return DataInfo(
        name=found.name,
        rows=len(rows),
        fingerprint=found.fingerprint,
        split_fingerprint=found.split_fingerprint,
        format_1_fingerprint=None if any(item.history for item in found.items) else fingerprint(rows),
    )


def capability_info(material: Material, has_likelihoods: bool = True) -> dict[Measure, DataInfo]:
    splits: dict[Measure, Split | None] = {"perplexity": material.prose, "mmlu": material.mmlu}
    return {
        measure: DataInfo(name=split.name, rows=len(split.rows), fingerprint=split.fingerprint)
        for measure, split in splits.items()
        if split and has_likelihoods
    } | {
        TASK + name: DataInfo(
            name=name, rows=len(task.questions), fingerprint=task.fingerprint, is_written=task.is_written
        )
        for name, task in material.tasks.items()
        if has_likelihoods or task.is_written
    }
