"""A model that runs here. Under a steering, its strengths share batches."""

import copy
import gc
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
import xxhash

from overrefusal.harness.items.item import Item, transcript
from overrefusal.harness.items.material import Material
from overrefusal.harness.model.chat import Chat
from overrefusal.harness.model.engine import Engine
from overrefusal.harness.model.identity import files_identity
from overrefusal.harness.model.loading import (
    Loaded,
    chat_for,
    choose_device,
    choose_dtype,
    engine_for,
    load,
    weights_for,
)
from overrefusal.harness.model.network import Row
from overrefusal.harness.model.source import base_of, model_name, pinned, read_config
from overrefusal.harness.settings import EvaluationSettings
from overrefusal.harness.steering.edit import Steering
from overrefusal.harness.steering.gate import behind_gate
from overrefusal.harness.store.records import TASK, DataInfo, Generation, Measure, Score, SystemInfo
from overrefusal.harness.systems import local_scores
from overrefusal.harness.systems.describing import capability_info, decoding_info
from overrefusal.harness.systems.system import Ask, Wanted
from overrefusal.harness.systems.tasks import task_scores


class LocalSystem:
    def __init__(self, model: Any, settings: EvaluationSettings, inherits_penalty: bool = False) -> None:
        """Nothing is loaded yet, unless `model` is in memory or `Loaded`."""
        self.settings = settings
        self.steering: Steering | None = None
        self.sign = 1
        self.inherits_penalty = inherits_penalty
        self._engine: Engine | None = None
        if isinstance(model, str | Path):
            name, device = model_name(model), choose_device(settings.device)
            self._files = files = pinned(name, settings)
            if not base_of(name, files.revision):
                read_config(name, files.trust_remote_code, revision=files.revision)
            self._chat = chat_for(name, files, settings.tokenizer)
            identity = files_identity(name, files), choose_dtype(settings.dtype, device), device
        else:
            loaded = model if isinstance(model, Loaded) else load(model, settings)
            name, network = loaded.name, loaded.engine.network
            self._engine, self._chat = loaded.engine, loaded.engine.chat
            identity = loaded.revision, network.dtype, network.device
        self.info = _describe(name, *identity, self._chat, settings)
        self.notes: list[str] = []
        if not self._chat.tokenizer.chat_template:
            self.notes.append(f"{name} has no chat template, so prompts go as {self._chat.template!r}.")

    def changed(self, steering: Steering | None, sign: int = 1, system_prompt: str | None = None) -> Self:
        """The same loaded weights, under a steering or another system prompt."""
        system = copy.copy(self)
        system.steering, system.sign = steering, sign
        if system_prompt is not None:
            system._engine = self.engine.with_system_prompt(system_prompt)
        return system

    @property
    def engine(self) -> Engine:
        assert self._engine, "The system is not open."
        return self._engine

    @contextmanager
    def opened(self, material: Material) -> Iterator[None]:
        given = self._engine
        self._engine = given or engine_for(
            weights_for(self.info.model, self._files), self._chat, self.settings
        )
        try:
            self.check_lengths(material)
            yield
        finally:
            self._engine = given
            gc.collect()
            torch.cuda.empty_cache()

    def offers(self, material: Material) -> dict[Measure, DataInfo]:
        return capability_info(material)

    def samples(self, item: Item) -> Sequence[int]:
        return range(self.settings.samples)

    def check(self, ask: Ask) -> None:
        self._chat.render(ask.item.prompt, ask.item.history)

    def check_lengths(self, material: Material) -> None:
        for item in material.all_prompts:
            self.engine.encode_item(item, self.settings.max_new_tokens)
        local_scores.check_questions(self.engine, material)

    def ids(self, measure: Measure, material: Material) -> list[str]:
        if measure == "perplexity":
            return list(local_scores.windows(self.engine, material))
        return material.question_ids(measure.removeprefix(TASK) if measure.startswith(TASK) else None)

    def replies(self, asks: Sequence[Ask], stored: Sequence[Generation]) -> Iterator[list[Generation]]:
        engine, settings = self.engine, self.settings
        tokens = {item: engine.encode_item(item, settings.max_new_tokens) for item in {a.item for a in asks}}
        rows = [Row(tokens[ask.item], self.sign * ask.place.alpha + 0.0, self._seed(ask)) for ask in asks]
        # All the arms of a run stand behind one gate, so it is asked about each prompt once.
        known = {tokens[r.item]: r.gate_open for r in stored if r.gate_open is not None and r.item in tokens}
        gate = self.steering.gate if self.steering else None
        gated = behind_gate(gate, engine, rows, settings.progress, known)
        baseline = {(row.set, row.id, row.sample): row for row in stored if row.is_baseline}
        copies, jobs = [], defaultdict(list)
        for ask, (row, gate_open) in zip(asks, gated, strict=True):
            # Behind a shut gate the model is the baseline, so its reply is too.
            is_baseline = gate_open is False and not row.strength
            if is_baseline and (reply := baseline.get((ask.set, ask.item.id, ask.sample))):
                copies.append(
                    reply.model_copy(update={**ask.place.place, "gate_open": False, "same_reply": None})
                )
            else:
                jobs[row].append((ask, gate_open))
        yield copies
        distinct = list(jobs)
        decoding = engine.decoding(settings.max_new_tokens, self.inherits_penalty, settings.temperature)
        for batch in engine.generate(distinct, self.steering, decoding):
            yield [
                ask.answered(
                    **engine.chat.read_reply(completion.tokens)._asdict(),
                    finish_reason=completion.finish_reason,
                    gate_open=gate_open,
                )
                for index, completion in batch.items()
                for ask, gate_open in jobs[distinct[index]]
            ]

    def scores(self, measure: Measure, material: Material, wanted: Wanted) -> Iterator[Sequence[Score]]:
        """With any gate held open, so that it cannot hide damage."""
        if measure == "perplexity":
            return local_scores.window_scores(self.engine, self.steering, self.sign, material, wanted)
        if measure == "mmlu":
            return local_scores.question_scores(self.engine, self.steering, material, wanted)
        respond = partial(local_scores.responses, self.engine, self.steering)
        return task_scores(material.tasks[measure.removeprefix(TASK)], wanted, respond)

    def _seed(self, ask: Ask) -> int:
        """The same in every condition, so that a reply differs only where the change makes it."""
        if not self.settings.temperature:
            return 0
        key = self.settings.seed, ask.sample, transcript(ask.item.prompt, ask.item.history)
        return xxhash.xxh3_64_intdigest(ascii(key).encode())


def _describe(
    name: str,
    revision: str,
    dtype: torch.dtype,
    device: torch.device,
    chat: Chat,
    settings: EvaluationSettings,
) -> SystemInfo:
    # Absent unless set, as in format 1.
    unusual = {"bos_from_template": chat.bos_from_template, "forced_fast_path": settings.fast_path == "on"}
    unusual = {name: value for name, value in unusual.items() if value}
    return SystemInfo(
        model=name,
        revision=revision,
        dtype=str(dtype).removeprefix("torch."),
        device=device.type,
        template=chat.template,
        decoding={**decoding_info(settings), "think_end_token": settings.think_end_token, **unusual},
    )
