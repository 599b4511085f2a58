"""`evaluate` and `compare`. The first is the second with no candidates."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ParamSpec, Protocol, overload

from overrefusal.errors import SettingsError
from overrefusal.harness.evaluation import provenance
from overrefusal.harness.evaluation.ledger import Ledger, open_ledger
from overrefusal.harness.evaluation.planning import Share, shared_material, shares
from overrefusal.harness.evaluation.recording import Recorder, expected_replies, expected_scores
from overrefusal.harness.items.material import REPORTED_SPLIT, Material
from overrefusal.harness.judging import load_judge
from overrefusal.harness.labelling import judge_info
from overrefusal.harness.model.ranks import Ranks
from overrefusal.harness.options import document, flag, typed_like
from overrefusal.harness.run import Run
from overrefusal.harness.settings import EvaluationSettings
from overrefusal.harness.store.folder import check_folder
from overrefusal.harness.store.records import Planned, Setup, Verb
from overrefusal.harness.systems.describing import items_info
from overrefusal.harness.systems.finding import arm_names, as_run, as_typed, find_system
from overrefusal.harness.systems.stored import StoredSystem
from overrefusal.harness.systems.system import System

log = logging.getLogger(__name__)

_NEED_A_LIVE_SYSTEM = (
    "system_prompt",
    "max_new_tokens",
    "temperature",
    "seed",
    "dtype",
    "template_arguments",
)
_Keywords = ParamSpec("_Keywords")


@dataclass(frozen=True)
class _EvaluateCall(EvaluationSettings):
    system: Any
    out: str | Path


@dataclass(frozen=True, kw_only=True)
class _CompareCall(EvaluationSettings):
    out: str | Path


class _Compare(Protocol[_Keywords]):
    """Typing cannot spell `*candidates` beside a model's keywords. For more than three, pass a list."""

    @overload
    def __call__(self, base: Any, first: Any, /, *_: _Keywords.args, **options: _Keywords.kwargs) -> Run: ...
    @overload
    def __call__(
        self, base: Any, a: Any, b: Any, /, *_: _Keywords.args, **options: _Keywords.kwargs
    ) -> Run: ...
    @overload
    def __call__(
        self, base: Any, a: Any, b: Any, c: Any, /, *_: _Keywords.args, **k: _Keywords.kwargs
    ) -> Run: ...


def _typed_for_compare(call: Callable[_Keywords, Any]) -> Callable[[Any], _Compare[_Keywords]]:
    return lambda function: document(function, EvaluationSettings)


@typed_like(_EvaluateCall, EvaluationSettings)
def evaluate(system: Any, out: str | Path, **options: Any) -> Run:
    """Measure one system's rates into the folder `out`, or resume doing so, and write the report.

    A system is a model's or adapter's Hub name or folder, a loaded model, `openai:MODEL@URL`, a file of
    replies, or a folder that `evaluate` made.
    """
    return _measure("eval", [system], Path(out).expanduser(), options)


@_typed_for_compare(_CompareCall)
def compare(base: Any, *candidates: Any, out: str | Path, **options: Any) -> Run:
    """Give each candidate a verdict against `base`, in the folder `out`. Systems are as for `evaluate`."""
    listed = [one for each in candidates for one in (each if isinstance(each, list | tuple) else [each])]
    if not listed:
        raise SettingsError(
            "There is nothing to compare with. Name a candidate, or use `eval` for one system."
        )
    return _measure("compare", [base, *listed], Path(out).expanduser(), options)


def _measure(verb: Verb, specs: Sequence[Any], folder: Path, options: Mapping[str, Any]) -> Run:
    given = {name: value for name, value in options.items() if value is not None}
    runs = [run for run in map(as_run, specs) if run]
    if any(run.path.resolve() == folder.resolve() for run in runs):
        raise SettingsError(f"{folder} is one of the systems. Give --out another folder.")
    settings = EvaluationSettings.resolve(_inherited(runs, given, len(runs) < len(specs)) | given)
    check_folder(folder)
    found = [find_system(spec, settings) for spec in specs]
    systems = dict(zip(arm_names(found), found, strict=True))
    material = shared_material(found, settings, given)
    if all(isinstance(system, StoredSystem) for system in found):
        idle = (flag(name) for name in _NEED_A_LIVE_SYSTEM if name in given)
        material.notes += [
            f"{name} changes nothing here, as every reply was already stored." for name in idle
        ]
    plan = shares(systems, material, settings)
    ranks = Ranks.join(settings.device)  # First, so that each rank's judge goes to its own GPU.
    judge = load_judge(settings.judge or "default")
    setup = Setup(
        **dict(found[0].info),
        candidates={name: system.info for name, system in list(systems.items())[1:]},
        data={str(name): items_info(each) for name, each in material.prompts.items()}
        | next(iter(plan.values())).data,
        judge=judge_info(judge),
    )
    for system in found:
        if isinstance(system, StoredSystem):
            system.judge = setup.judge
    command = provenance.command(
        verb, list(map(as_typed, specs, found)), EvaluationSettings, given, setup, str(folder)
    )
    recorder = Recorder(folder, judge, settings, ranks)
    with open_ledger(recorder, provenance.new_record(verb, command, setup, settings)) as ledger:
        _record_all(systems, plan, material, recorder, ledger)
    return ledger.run


def _inherited(runs: Sequence[Run], given: Mapping[str, Any], has_others: bool) -> dict[str, Any]:
    """A system that has to run is measured as the stored ones were."""
    if not runs:
        return {}
    options = dict(runs[0].record.options)
    if given.get("temperature") == 0:
        options.pop("samples", None)
    # A folder's record never decides which code runs, or where a key is sent.
    if options.pop("include_path", None) and has_others and not given.keys() & {"include_path", "tasks"}:
        log.warning("The tasks of %s are left out. Give --include-path to run them.", runs[0].path)
        options.pop("tasks", None)
    names = {run.record.setup.judge.name for run in runs}
    if len(names) == 1 and names <= {"default", "reference"}:
        options["judge"] = names.pop()
    elif "judge" not in given:
        log.warning("Stored replies are labelled again by the default judge. --judge names another.")
    return options


def _record_all(
    systems: Mapping[str, System],
    plan: Mapping[str, Share],
    material: Material,
    recorder: Recorder,
    ledger: Ledger,
) -> None:
    earlier = {planned.arm: planned.expected for planned in ledger.record.plan}
    conditions = {
        name: Planned(
            arm=name,
            split=REPORTED_SPLIT,
            alpha=0,
            role="candidate" if position else "baseline",
            # Scores are counted once the system is open, since windows of prose depend on its tokenizer.
            expected=expected_replies(system, material)
            | {m: earlier.get(name, {}).get(m, 1) for m in plan[name].data},
            replies_only=plan[name].replies_only,
        )
        for position, (name, system) in enumerate(systems.items())
    }
    with recorder.ranks.together():
        # A server's check is its first reply, which falls to the first rank.
        for name, system in systems.items() if recorder.ranks.leads else ():
            for ask in recorder.missing_replies(system, [conditions[name]], material)[:1]:
                system.check(ask)
    ledger.note(*material.notes, *(note for system in systems.values() for note in system.notes))
    ledger.plan(conditions.values())
    for name, system in systems.items():
        planned = conditions[name]
        if any(recorder.ranks.exchange(not recorder.is_stored(planned))):
            with system.opened(material):
                scores = {measure: expected_scores(system, measure, material) for measure in plan[name].data}
                planned = planned.model_copy(update={"expected": planned.expected | scores})
                ledger.plan([planned])
                recorder.record(system, [planned], material)
            ledger.note(*system.notes)
        else:
            log.info("%s: every row is already stored.", name)
