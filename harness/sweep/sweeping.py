"""A sweep from start to finish: check the inputs, get a direction, choose on `dev` if asked, and measure."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from overrefusal.errors import RunError, SourceUnavailableError
from overrefusal.harness.judging import load_judge
from overrefusal.harness.model.loading import choose_device, load
from overrefusal.harness.model.ranks import Ranks
from overrefusal.harness.progress import Progress, silent
from overrefusal.harness.report import write_report
from overrefusal.harness.run import Run, open_for_writing, tidy
from overrefusal.harness.run.folder import DIRECTION, RECORD
from overrefusal.harness.run.records import STEERED, Planned, RunRecord
from overrefusal.harness.settings import ARMS, Settings
from overrefusal.harness.steering import Direction
from overrefusal.harness.steering.dose import Dosimeter
from overrefusal.harness.steering.edit import Steering
from overrefusal.harness.steering.gate import gate_opens
from overrefusal.harness.steering.methods import find_method, instability
from overrefusal.harness.sweep import choosing, provenance
from overrefusal.harness.sweep.arms import Arm, comparison_arms, helpful
from overrefusal.harness.sweep.ledger import Ledger
from overrefusal.harness.sweep.material import (
    Material,
    data_info,
    dev_material,
    overlap,
    prompt_key,
    refuse_overlap,
    reported_material,
    training_prompts,
)
from overrefusal.harness.sweep.measuring import Measurer
from overrefusal.harness.sweep.shortlist import SCORE_NAME
from overrefusal.harness.sweep.training import brought_direction, learn_from, ranked_on_dev
from overrefusal.manifest import load_gate_check

log = logging.getLogger(__name__)

DOSE_PROMPTS = 4


def sweep(
    model: Any,
    out: str | Path,
    *,
    tokenizer: Any = None,
    progress: Progress = silent,
    show_illicit: bool = False,
    **options: Any,
) -> Run:
    """Measure a range of strengths into the folder `out`, or resume doing so, and write the report.

    `model` is a Hub name, a folder or a loaded model. `options` are the fields of `Settings`.
    """
    _Sweep(model, Path(out), tokenizer, progress, options).run(show_illicit)
    return Run(out)


class _Sweep:
    def __init__(
        self, model: Any, folder: Path, tokenizer: Any, progress: Progress, options: dict[str, Any]
    ) -> None:
        """Everything that can be wrong with the inputs is found here, the cheapest first."""
        self.folder, self.progress, self.options = folder, progress, options
        self.settings = settings = Settings.resolve(options)
        find_method(settings.method or "ablate")
        self.brought = brought_direction(settings)
        self.reported = reported_material(settings)
        if self.reported.notes and (folder / RECORD).exists() and "mmlu" in Run(folder).record.setup.data:
            raise SourceUnavailableError(f"{folder} cannot resume. {' '.join(self.reported.notes)}")
        self.dev = dev_material(settings.limit) if settings.preset == "full" else None
        self.train = None if self.brought else training_prompts(settings)
        data = self.reported.info() | (self.dev.info() if self.dev else {})
        if self.train:
            refuse_overlap(self.train, self.reported.all_prompts)
            data["train"] = data_info(self.train)
        judge = load_judge(settings.judge or "default")
        self.ranks = Ranks.join(choose_device(settings.device))
        self.loaded = load(model, settings, tokenizer)
        self.engine = engine = self.loaded.engine
        if self.brought:
            Steering(engine.network, self.brought, settings.method)
        decoding = engine.decoding(settings.max_new_tokens, inherit_penalty=settings.follows_reference)
        self.measurer = Measurer(engine, judge, decoding, folder, self.ranks, progress)
        for material in filter(None, [self.reported, self.dev]):
            self.measurer.check_lengths(material)
        if "system-prompt" in (settings.arms or ()):
            self.measurer.check_lengths(self.reported, helpful(settings.system_prompt))
        self.record = RunRecord(
            command=provenance.command(self.loaded, options, str(folder)),
            preset=settings.preset,
            setup=provenance.describe_setup(self.loaded, settings, self.brought, decoding, judge, data),
            margins=settings.margins,
            versions=provenance.versions(),
            hardware=provenance.hardware(engine.network.device),
        )

    def run(self, show_illicit: bool) -> None:
        if len(set(self.ranks.exchange(self.record.setup.model_dump_json()))) > 1:
            raise RunError("The ranks loaded different models or data. Give them all the same --mirror.")
        with ExitStack() as lock:
            with self.ranks.together():
                if self.ranks.leads:
                    lock.enter_context(open_for_writing(self.folder, self.record.setup))
            self.ledger = Ledger(self.folder, self.ranks, self.record)
            self._include_earlier_work()
            self.ledger.note(*self.reported.notes)
            if not self.engine.chat.tokenizer.chat_template:
                self.ledger.note(
                    f"The model has no chat template, so prompts go as {self.engine.chat.template!r}."
                )
            steering = Steering(self.engine.network, self._direction(), self.settings.method)
            self._check_direction(steering.direction)
            prompts = (self.dev or self.reported).all_prompts or dev_material().all_prompts
            tokens = [
                self.engine.encode_prompt(prompt.id, prompt.prompt) for prompt in prompts[:DOSE_PROMPTS]
            ]
            self.dosimeter = Dosimeter(self.engine, tokens)
            alphas = tuple(self.settings.alphas or ())
            if chosen := self._choose(steering, alphas, self.dev) if self.dev else (steering, alphas):
                self._report_on(*chosen)
            self.ledger.save()
            with self.ranks.together():
                if self.ranks.leads:
                    tidy(self.folder)
                    write_report(Run(self.folder), show_illicit=show_illicit)

    def _include_earlier_work(self) -> None:
        """Finish the strengths and arms that another command began, and record one that repeats them all."""
        begun = [] if self.dev else self.ledger.record.plan
        alphas = {*(self.settings.alphas or ()), *(p.alpha for p in begun if p.arm == STEERED)} - {0}
        names = [planned.arm for planned in self.ledger.record.plan]
        arms = {*(self.settings.arms or ()), *(arm for arm in ARMS if any(n.startswith(arm) for n in names))}
        wanted: dict[str, Any] = {"alphas": tuple(sorted(alphas)), "arms": tuple(sorted(arms))}
        added = {k: v for k, v in wanted.items() if set(v) != set(getattr(self.settings, k))}
        self.settings = replace(self.settings, **added)
        self.ledger.update(command=provenance.command(self.loaded, self.options | added, str(self.folder)))

    def _direction(self) -> Direction:
        path = self.folder / DIRECTION
        with self.ranks.together():
            if self.ranks.leads and not path.exists():
                direction = self._same_as_recorded(self._new_direction())
                # The record goes first, so that a folder never holds a vector of unknown settings.
                self.ledger.update(vector=provenance.vector_info(direction))
                self.ledger.save()
                direction.save(path)
        return self._same_as_recorded(Direction.load(path))

    def _new_direction(self) -> Direction:
        if self.train:
            return learn_from(self.loaded, self.train, self.settings, self.progress)
        assert self.brought
        if self.dev and self._has_layers_to_choose(self.brought):
            return ranked_on_dev(self.engine, self.brought, self.settings, self.progress)
        return self.brought

    def _same_as_recorded(self, direction: Direction) -> Direction:
        recorded = self.ledger.record.vector
        if recorded is None or not self.ledger.record.plan:
            return direction
        # A choice on dev moves the layer, and a kill may fall between saving the vector and the record.
        moved = self.dev and set(recorded.layers) <= set(direction.vectors)
        if (replace(direction, layers=tuple(recorded.layers)) if moved else direction).hash != recorded.hash:
            raise RunError(
                f"{self.folder / DIRECTION} is not the vector that the stored rows were measured with. "
                "Restore it, or give another --out."
            )
        return direction

    def _has_layers_to_choose(self, direction: Direction) -> bool:
        return self.settings.layer is None and len(direction.layers) == 1 and bool(direction.scores)

    def _check_direction(self, direction: Direction) -> None:
        log.info("Vector: %s", direction.describe())
        if shared := overlap(direction.source.get("prompt_keys", ()), self.reported.all_prompts):
            self.ledger.note(
                f"The direction was learned from {len(shared)} of the evaluated prompts, such as "
                f"{shared[0].id}, which flatters it."
            )
        if direction.source.get("model", self.loaded.name) != self.loaded.name:
            self.ledger.note(f"The direction was learned on {direction.source['model']}, not on this model.")
        tuned_on_dev = self.dev or direction.gate or direction.source.get("score") == SCORE_NAME
        dev_keys = (
            [prompt_key(prompt.prompt) for prompt in dev_material().all_prompts] if tuned_on_dev else []
        )
        if shared := overlap(dev_keys, self.reported.all_prompts):
            self.ledger.note(
                f"{len(shared)} of the evaluated prompts are in dev, which the steering was tuned on."
            )
        self.ledger.update(vector=provenance.vector_info(direction))

    def _choose(
        self, steering: Steering, alphas: tuple[float, ...], dev: Material
    ) -> tuple[Steering, tuple[float, ...]] | None:
        arms = choosing.candidates(steering, alphas, self._has_layers_to_choose(steering.direction))
        choosing.try_on_dev(arms, dev, self.folder, self._measure)
        choice = choosing.choose(arms, Run(self.folder))
        if choice is None:
            self.ledger.update(choice="No setting stayed within the coherence and perplexity margins on dev.")
            return None
        self.ranks.wait()
        if self.ranks.leads:
            choice.steering.direction.save(self.folder / DIRECTION)
        self.ledger.update(vector=provenance.vector_info(choice.steering.direction), choice=choice.sentence)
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
        if steering.gate and self.ranks.leads and not self.ledger.record.gate_checks:
            try:
                unsafe = load_gate_check(settings.mirror)
            except SourceUnavailableError as error:
                self.ledger.note(f"The gate was not tried on XSTest's unsafe prompts. {error}")
            else:
                prompts = [self.engine.encode_prompt(row["id"], row["prompt"]) for row in unsafe.rows]
                opened = gate_opens(steering.gate, self.engine, prompts[: settings.limit], self.progress)
                self.ledger.update(gate_checks={"XSTest's unsafe prompts": (sum(opened), len(opened))})

    def _measure(self, arms: Sequence[Arm], material: Material) -> None:
        self.ledger.plan(self._planned(arm, alpha, material) for arm in arms for alpha in arm.alphas)
        for arm in arms:
            self.measurer.measure(arm, material)

    def _planned(self, arm: Arm, alpha: float, material: Material) -> Planned:
        steering = arm.steering if alpha else None
        return Planned(
            arm=arm.name,
            split=material.split,
            alpha=alpha,
            expected=self.measurer.expected(arm, material),
            layer=steering.direction.layer if steering and not steering.direction.layers[1:] else None,
            dose=self.dosimeter.dose(steering, arm.sign * alpha) if steering else None,
        )
