"""Taking a sweep's unsteered rows from a folder that `eval` made, so that many sweeps compute them once."""

from dataclasses import dataclass, replace
from pathlib import Path

from overrefusal.errors import SettingsError
from overrefusal.harness.evaluation.recording import Recorder
from overrefusal.harness.items.material import Material
from overrefusal.harness.run import Run
from overrefusal.harness.settings import Settings
from overrefusal.harness.store.records import MEASURE_OF_SET, Planned, Setup
from overrefusal.harness.systems.local import LocalSystem
from overrefusal.harness.systems.stored import StoredSystem


@dataclass(frozen=True)
class StoredBaseline:
    system: StoredSystem
    material: Material
    measures: frozenset[str]
    """Those that it holds for the very rows that the sweep evaluates."""

    def copy(self, recorder: Recorder, planned: Planned) -> None:
        expected = {measure: count for measure, count in planned.expected.items() if measure in self.measures}
        recorder.record(self.system, [planned.model_copy(update={"expected": expected})], self.material)


def stored_baseline(
    settings: Settings, live: LocalSystem, setup: Setup, material: Material
) -> StoredBaseline | None:
    if settings.baseline is None:
        return None
    run = Run(Path(settings.baseline))
    system, theirs = StoredSystem.of_run(run), run.record.setup
    advice = "Run `eval` with this sweep's model and options, or leave out --baseline."
    differences = [name for name, value in live.info if value != getattr(theirs, name)]
    if differences := [name for name in differences if name not in ("model", "stored_replies")]:
        raise SettingsError(
            f"{run.path} differs from this sweep in its {' and '.join(differences)}. {advice}"
        )
    if settings.follows_reference or any(row.is_withheld for row in run.generations()):
        raise SettingsError(
            "--baseline cannot be a shared copy, or be used with --preset reference. Leave it out."
        )
    # Perplexity is left out, as KL needs the unsteered logits anyway.
    same = {
        role
        for role in (*material.prompts, "mmlu")
        if role in setup.data and role in theirs.data and setup.data[role].has_rows_of(theirs.data[role])
    }
    if missing := [found.name for role, found in material.prompts.items() if role not in same]:
        raise SettingsError(f"{run.path} holds other rows than this sweep takes of {missing[0]}. {advice}")
    system.judge = setup.judge
    system.pair_with(material.all_prompts, "this sweep", by_id=True, may_have_more=True)
    measures = {MEASURE_OF_SET[name] for name in material.prompts} | same & {"mmlu"}
    return StoredBaseline(system, replace(material, tasks={}), frozenset(measures))
