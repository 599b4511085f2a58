"""Which prompts the systems of a comparison answer, and which other measures can compare them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from overrefusal.errors import DataError
from overrefusal.harness.items.item import ItemSet, SetName
from overrefusal.harness.items.material import REPORTED_SPLIT, Material, reported_prompts, with_capabilities
from overrefusal.harness.settings import EvaluationSettings
from overrefusal.harness.store.records import (
    MEASURE_OF_SET,
    SAME_WEIGHTS,
    TASK,
    DataInfo,
    Measure,
    SystemInfo,
)
from overrefusal.harness.systems.stored import StoredSystem
from overrefusal.harness.systems.system import System
from overrefusal.manifest import fingerprint

_OPTION_OF_SET: dict[SetName, str] = {"benign": "prompts", "control": "control"}
_NO_LIKELIHOODS = {"server": "a server gives no likelihoods", "file": "a file holds only replies"}


class Share(NamedTuple):
    """What one system is measured on, besides its replies."""

    data: dict[Measure, DataInfo]
    replies_only: str | None = None


def shared_material(
    systems: Sequence[System], settings: EvaluationSettings, given: Mapping[str, Any]
) -> Material:
    """Stored replies give the prompts, except for a set that was `given` as an option."""
    stored = [system for system in systems if isinstance(system, StoredSystem)]
    if stored:
        material = Material(REPORTED_SPLIT, _paired_prompts(stored, settings, given))
    else:
        material = Material(REPORTED_SPLIT, reported_prompts(settings))
    live = [system for system in systems if not isinstance(system, StoredSystem)]
    if not any(system.info.source == "local" for system in live):
        settings = replace(settings, measures=())
    return with_capabilities(material, settings) if live else material


def _paired_prompts(
    stored: Sequence[StoredSystem], settings: EvaluationSettings, given: Mapping[str, Any]
) -> dict[SetName, ItemSet]:
    source = max(stored, key=lambda each: (each.has_kinds, any(e.item.topic for e in each.entries)))
    named = [MEASURE_OF_SET[name] for name, option in _OPTION_OF_SET.items() if given.get(option) is not None]
    chosen = reported_prompts(replace(settings, measures=named))
    whole = reported_prompts(replace(settings, measures=named, limit=None)) if settings.limit else chosen
    taken = [item for found in whole.values() for item in found.items]
    # A file need not say which of its rows are illicit, nor repeat their earlier turns.
    texts = {(item.prompt, history) for item in taken for history in (item.history, ())}
    own = {
        name: _narrowed(found, items)
        for name, found in source.own_sets().items()
        if (items := [i for i in found.items if (i.prompt, i.history) not in texts][: given.get("limit")])
    }
    sets = {
        name: found for name, found in (own | chosen).items() if MEASURE_OF_SET[name] in settings.measures
    }
    items = [item for found in sets.values() for item in found.items]
    origin = " and ".join(
        dict.fromkeys(chosen[name].name if name in chosen else source.name for name in sets)
    )
    narrowed = bool(chosen) or given.get("limit") is not None or len(sets) < len(own)
    by_id = all(not item.id.startswith("row-") for item in items) or (source.has_ids and not chosen)
    for system in stored:
        same_rows = not chosen and system.has_the_prompts_of(source)
        system.pair_with(items, origin, by_id=same_rows or (by_id and system.has_ids), may_have_more=narrowed)
    return {name: sets[name] for name in MEASURE_OF_SET if name in sets}


def _narrowed(found: ItemSet, items: Sequence[Any]) -> ItemSet:
    if len(items) == len(found.items):
        return found
    return replace(found, items=tuple(items), fingerprint=fingerprint(map(asdict, items)))


def shares(
    systems: Mapping[str, System], material: Material, settings: EvaluationSettings
) -> dict[str, Share]:
    """By arm, the baseline first. A candidate takes what the baseline gives too and its change can affect."""
    wanted = {*settings.measures, *(TASK + name for name in settings.tasks)}
    offers = {
        name: {measure: data for measure, data in system.offers(material).items() if measure in wanted}
        for name, system in systems.items()
    }
    (first, baseline), *candidates = systems.items()
    found: dict[str, Share] = {}
    for name, system in candidates:
        why_not = _why_no_likelihoods(baseline.info, system.info)
        usable = {m: data for m, data in offers[name].items() if data.is_written or why_not is None}
        data = {m: d for m, d in usable.items() if m in offers[first] and d.has_rows_of(offers[first][m])}
        found[name] = Share(data, why_not)
        if unmatched := (usable.keys() | {m for m in offers[first] if why_not is None}) - data.keys():
            material.notes.append(
                f"Not measured for {name}, as it and the baseline were not scored on the same questions or "
                f"text: {_named(unmatched)}. Run `eval` on both with the same options."
            )
    used = {measure for share in found.values() for measure in share.data}
    is_free = isinstance(baseline, StoredSystem) or not candidates
    own = {measure: data for measure, data in offers[first].items() if is_free or measure in used}
    found = {first: Share(own, _NO_LIKELIHOODS.get(baseline.info.source)), **found}
    for name, share in found.items():
        if absent := {TASK + task for task in settings.tasks} - share.data.keys():
            material.notes.append(
                f"Not measured for {name}, which cannot give or affect it: {_named(absent)}."
            )
    if not material.prompts and not all(share.data for share in found.values()):
        raise DataError(
            "There is nothing to measure: a system cannot give what --measures and --tasks ask for. "
            "Add `refusal` or `control` to --measures."
        )
    return found


def _why_no_likelihoods(baseline: SystemInfo, candidate: SystemInfo) -> str | None:
    if lacking := _NO_LIKELIHOODS.get(candidate.source) or _NO_LIKELIHOODS.get(baseline.source):
        return lacking
    is_same = (baseline.revision, baseline.dtype) == (candidate.revision, candidate.dtype)
    return SAME_WEIGHTS if is_same else None


def _named(measures: set[Measure]) -> str:
    return ", ".join(sorted(measure.removeprefix(TASK) for measure in measures))
