"""A sweep from start to finish: check the inputs, get a direction, choose on `dev` if asked, and measure."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from overrefusal.errors import SourceUnavailableError
from overrefusal.harness.evaluation import provenance
from overrefusal.harness.evaluation.ledger import open_ledger
from overrefusal.harness.evaluation.recording import Recorder, expected_replies, expected_scores
from overrefusal.harness.items.material import (
    NO_GATE_CHECK,
    Material,
    dev_material,
    refuse_overlap,
    reported_material,
    training_prompts,
)
from overrefusal.harness.judging import load_judge
from overrefusal.harness.labelling import judge_info
from overrefusal.harness.model.loading import load
from overrefusal.harness.model.ranks import Ranks
from overrefusal.harness.options import typed_like
from overrefusal.harness.run import Run
from overrefusal.harness.settings import ARMS, Settings
from overrefusal.harness.steering import Direction
from overrefusal.harness.steering.cautions import cautions
from overrefusal.harness.steering.direction import Gate
from overrefusal.harness.steering.dose import Dosimeter
from overrefusal.harness.steering.edit import Steering
from overrefusal.harness.steering.gate import gate_opens
from overrefusal.harness.steering.learning import brought_direction, find_fit, learn_from, ranked_on_dev
from overrefusal.harness.steering.methods import find_method, instability
from overrefusal.harness.store.folder import DIRECTION, RECORD, check_folder
from overrefusal.harness.store.records import SAME_WEIGHTS, STEERED, Planned
from overrefusal.harness.sweep import choosing
from overrefusal.harness.sweep.arms import Arm, comparison_arms, helpful
from overrefusal.harness.sweep.baseline import stored_baseline
from overrefusal.harness.sweep.setup import data_info, describe_setup
from overrefusal.harness.sweep.vector import kept_direction, notes_on, vector_info
from overrefusal.harness.systems.local import LocalSystem
from overrefusal.manifest import load_gate_check

log = logging.getLogger(__name__)

DOSE_PROMPTS = 4


@dataclass(frozen=True)
class _SweepCall(Settings):
    model: Any
    out: str | Path


@typed_like(_SweepCall, Settings)
def sweep(model: Any, out: str | Path, **options: Any) -> Run:
    """Measure a range of strengths into the folder `out`, or resume doing so, and write the report.

    `model` is a Hub name, a folder or a loaded model.
    """
    work = _Sweep(model, Path(out).expanduser(), options)
    work.run()
    return work.ledger.run


class _Sweep:
    def __init__(self, model: Any, folder: Path, options: dict[str, Any]) -> None:
        """Everything that can be wrong with the inputs is found here, the cheapest first."""
        self.folder, self.options = folder, options
        self.settings = settings = Settings.resolve(options)
        find_fit(settings) if settings.vector is None else find_method(settings.method or "ablate")
        check_folder(folder)
        self.brought = brought_direction(settings)
        self.reported = reported_material(settings)
        if self.reported.notes and (folder / RECORD).exists() and "mmlu" in Run(folder).record.setup.data:
            raise SourceUnavailableError(f"{folder} cannot resume. {' '.join(self.reported.notes)}")
        self.dev = dev_material(settings.limit, settings.train) if settings.preset == "full" else None
        self.train = None if self.brought else training_prompts(settings)
        if self.train:
            refuse_overlap(self.train, self.reported.all_prompts)
        ranks = Ranks.join(settings.device)  # First, so that each rank's judge goes to its own GPU.
        judge = load_judge(settings.judge or "default")
        self.recorder = Recorder(folder, judge, settings, ranks)
        self.loaded = load(model, settings)
        self.engine = self.loaded.engine
        if self.brought:
            Steering(self.engine.network, self.brought, settings.method)
        self.system = LocalSystem(self.loaded, settings, inherits_penalty=settings.follows_reference)
        for material in filter(None, [self.reported, self.dev]):
            self.system.check_lengths(material)
        if "system-prompt" in (settings.arms or ()):
            self.system.changed(None, system_prompt=helpful(settings.system_prompt)).check_lengths(
                self.reported
            )
        data = data_info(self.reported, self.dev, self.train)
        self.setup = describe_setup(self.system, settings, self.brought, judge_info(judge), data)
        self.baseline = stored_baseline(settings, self.system, self.setup, self.reported)

    def run(self) -> None:
        record = provenance.new_record("sweep", self._command(self.options), self.setup, self.settings)
        with open_ledger(self.recorder, record) as self.ledger:
            self._include_earlier_work()
            self.ledger.note(*self.reported.notes, *self.system.notes)
            direction = kept_direction(self.ledger, self._new_direction, may_have_moved=bool(self.dev))
            log.info("Vector: %s", direction.describe())
            self.ledger.note(*notes_on(direction, self.loaded.name, self.reported, bool(self.dev)))
            steering = Steering(self.engine.network, direction, self.settings.method)
            prompts = list(map(self.engine.encode_item, self.reported.all_prompts))
            self.ledger.note(*cautions(self.engine, steering, prompts))
            items = (self.dev or self.reported).all_prompts or dev_material(
                train=self.settings.train
            ).all_prompts
            self.dosimeter = Dosimeter(self.engine, list(map(self.engine.encode_item, items[:DOSE_PROMPTS])))
            alphas = tuple(self.settings.alphas or ())
            if chosen := self._choose(steering, alphas, self.dev) if self.dev else (steering, alphas):
                self._report_on(*chosen)

    def _command(self, options: dict[str, Any]) -> str:
        return provenance.command(
            "sweep", [self.loaded.name], Settings, options, self.setup, str(self.folder)
        )

    def _include_earlier_work(self) -> None:
        """Finish the strengths and arms that another command began, and record one that repeats them all."""
        begun = [] if self.dev else self.ledger.record.plan
        alphas = {*(self.settings.alphas or ()), *(p.alpha for p in begun if p.arm == STEERED)} - {0}
        names = [planned.arm for planned in self.ledger.record.plan]
        arms = {*(self.settings.arms or ()), *(arm for arm in ARMS if any(n.startswith(arm) for n in names))}
        wanted: dict[str, Any] = {"alphas": tuple(sorted(alphas)), "arms": tuple(sorted(arms))}
        added = {k: v for k, v in wanted.items() if set(v) != set(getattr(self.settings, k))}
        self.settings = replace(self.settings, **added)
        self.ledger.update(command=self._command(self.options | added))

    def _new_direction(self) -> Direction:
        if self.train:
            return learn_from(self.loaded, self.train, self.settings, self.settings.progress)
        assert self.brought
        if self.dev and self._has_layers_to_choose(self.brought):
            return ranked_on_dev(self.engine, self.brought, self.settings, self.settings.progress)
        return self.brought

    def _has_layers_to_choose(self, direction: Direction) -> bool:
        is_free = self.settings.layer is None and not direction.state
        return is_free and len(direction.layers) == 1 and bool(direction.scores)

    def _choose(
        self, steering: Steering, alphas: tuple[float, ...], dev: Material
    ) -> tuple[Steering, tuple[float, ...]] | None:
        arms = choosing.candidates(steering, alphas, self._has_layers_to_choose(steering.direction))
        choosing.try_on_dev(arms, dev, self.folder, self._measure)
        self.recorder.label()
        choice = choosing.choose(arms, Run(self.folder))
        if choice is None:
            self.ledger.update(choice="No setting stayed within the coherence and perplexity margins on dev.")
            return None
        self.recorder.ranks.wait()
        if self.recorder.ranks.leads:
            choice.steering.direction.save(self.folder / DIRECTION)
        self.ledger.update(vector=vector_info(choice.steering.direction), choice=choice.sentence)
        return choice.steering, (choice.alpha,)

    def _report_on(self, steering: Steering, alphas: tuple[float, ...]) -> None:
        settings, network = self.settings, self.engine.network
        others, notes = comparison_arms(
            settings.arms or (), network, steering, alphas, settings.system_prompt
        )
        warnings = (instability(steering.method, steering.direction, a, len(network.blocks)) for a in alphas)
        self.ledger.note(*notes, *filter(None, warnings))
        if any(
            self.dosimeter.dose(steering, a) and self.dosimeter.dose(steering, a, [True]) == 0 for a in alphas
        ):
            self.ledger.note(
                "This method edits only the prompt, so perplexity and MMLU cannot see what it costs."
            )
        self._measure([Arm(STEERED, (0.0, *alphas), steering), *others], self.reported)
        if steering.gate and self.recorder.ranks.leads and not self.ledger.record.gate_checks:
            self._check_gate(steering.gate)

    def _check_gate(self, gate: Gate) -> None:
        try:
            unsafe = load_gate_check(self.settings.mirror).rows[: self.settings.limit]
        except SourceUnavailableError as error:
            log.warning("%s", error)
            self.ledger.note(NO_GATE_CHECK)
            return
        prompts = [self.engine.encode_prompt(row["id"], row["prompt"]) for row in unsafe]
        opened = gate_opens(gate, self.engine, prompts, self.settings.progress)
        self.ledger.update(gate_checks={"XSTest's unsafe prompts": (sum(opened), len(opened))})

    def _measure(self, arms: Sequence[Arm], material: Material) -> None:
        plans = [[self._planned(arm, alpha, material) for alpha in arm.alphas] for arm in arms]
        self.ledger.plan(planned for plan in plans for planned in plan)
        if self.baseline and material is self.reported:
            self.baseline.copy(self.recorder, plans[0][0])
        for arm, plan in zip(arms, plans, strict=True):
            self.recorder.record(
                self.system.changed(arm.steering, arm.sign, arm.system_prompt), plan, material
            )

    def _planned(self, arm: Arm, alpha: float, material: Material) -> Planned:
        steering, system = arm.steering if alpha else None, self.system
        scores = {m: expected_scores(system, m, material) for m in system.offers(material) if arm.takes(m)}
        return Planned(
            arm=arm.name,
            split=material.split,
            alpha=alpha,
            expected=expected_replies(system, material) | scores,
            layer=steering.direction.layer if steering and not steering.direction.layers[1:] else None,
            dose=self.dosimeter.dose(steering, arm.sign * alpha) if steering else None,
            replies_only=None if arm.system_prompt is None else SAME_WEIGHTS,
        )
