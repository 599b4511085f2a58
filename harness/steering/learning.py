"""Learning a direction, and a gate if the method has one, from the training prompts."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from overrefusal.errors import DataError, VectorError
from overrefusal.harness.items.item import ItemSet
from overrefusal.harness.items.loading import load_prompts
from overrefusal.harness.items.material import (
    MISCHIEF,
    dev_material,
    item_key,
    refuse_overlap,
    released_with,
    reported_prompts,
    training_prompts,
    tuning_material,
)
from overrefusal.harness.judging import load_judge
from overrefusal.harness.judging.labels import ANSWERS, REFUSALS
from overrefusal.harness.model.engine import Engine, in_order
from overrefusal.harness.model.loading import Loaded, load
from overrefusal.harness.model.network import Row
from overrefusal.harness.options import typed_like
from overrefusal.harness.progress import Progress, tracked
from overrefusal.harness.settings import Settings
from overrefusal.harness.steering import Direction, read_vector, shortlist
from overrefusal.harness.steering.edit import Steering
from overrefusal.harness.steering.gate import Examples, Probed, fit_gate
from overrefusal.harness.steering.groups import Group
from overrefusal.harness.steering.methods import BUILT_IN, GATED, find_method
from overrefusal.harness.steering.separation import cohens_d, orthogonal

log = logging.getLogger(__name__)

FEWEST = 2


@dataclass(frozen=True)
class _LearnCall(Settings):
    model: Any


@typed_like(_LearnCall, Settings)
def learn(model: Any, **options: Any) -> Direction:
    """Learn a direction for every layer, and choose one.

    Prompts of the sets that a sweep with these options would evaluate are refused as training data.
    """
    settings = Settings.resolve(options)
    find_method(settings.method or "ablate")
    train = training_prompts(settings)
    for evaluated in reported_prompts(replace(settings, measures=("refusal", "control"))).values():
        refuse_overlap(train, evaluated.items)
    return learn_from(load(model, settings), train, settings, settings.progress)


def brought_direction(settings: Settings) -> Direction | None:
    if isinstance(settings.vector, str | Path):
        return read_vector(
            settings.vector, layer=settings.layer, towards=settings.towards, norm=settings.norm
        )
    if settings.vector is not None and not isinstance(settings.vector, Direction):
        raise VectorError(
            "`vector` takes a file's path or a Direction, such as Direction({12: tensor}, (12,))."
        )
    return (
        settings.vector
        if settings.vector is None or settings.layer is None
        else settings.vector.at(settings.layer)
    )


def direction_kind(settings: Settings) -> str:
    return settings.direction or ("false-refusal" if settings.method == GATED else "refusal")


def ranks_on_dev(settings: Settings) -> bool:
    """The reference protocol takes the layer that separates best in-sample, which wording alone can do."""
    return settings.layer is None and not settings.follows_reference


def learn_from(loaded: Loaded, train: ItemSet, settings: Settings, progress: Progress) -> Direction:
    engine, kind = loaded.engine, direction_kind(settings)
    if settings.layer is not None and not 0 <= settings.layer <= len(engine.network.blocks):
        raise VectorError(
            f"--layer is {settings.layer}. Give a boundary from 0 to {len(engine.network.blocks)}."
        )
    illicit = torch.tensor([prompt.kind == "illicit" for prompt in train.items])
    if min(illicit.sum(), (~illicit).sum()) < FEWEST:
        raise DataError(
            f"{train.name} is too small to learn from. Give at least {FEWEST} prompts of each kind."
        )
    if settings.method == GATED or ranks_on_dev(settings):
        refuse_overlap(train, dev_material(train=settings.train).all_prompts)

    benign, others = (Group(kinds.nonzero().flatten().tolist()) for kinds in (~illicit, illicit))
    towards, away = others, benign
    if kind != "refusal":
        towards, away = _refused_and_answered(engine, train, settings, progress)
    probed = Probed(engine, train) if settings.method == GATED else None
    for index, states in _states(engine, train, progress, final_norm=settings.follows_reference):
        for group in {benign, others, towards, away}:
            group.add(index, states[:, 0])
        if probed:
            probed.add(index, states)
    vectors = towards.mean - away.mean
    if kind == "false-refusal-orthogonal":
        vectors = orthogonal(vectors, others.mean - benign.mean)
    if not vectors.isfinite().all():
        raise VectorError(
            "The model's activations are not finite, so nothing can be learned. Try --dtype float32."
        )
    # Every prompt ends in the same token, so at boundary 0 only rounding or position tells the groups apart.
    scores = dict(enumerate([0.0, *cohens_d(towards.sample, away.sample, vectors)[1:].tolist()]))

    direction = Direction(
        vectors=dict(enumerate(vectors)),
        layers=(shortlist.best_layers(scores, 1)[0] if settings.layer is None else settings.layer,),
        method=str(settings.method) if settings.method in BUILT_IN else None,
        centres=dict(enumerate(away.mean)),
        scores=scores,
        source={
            "model": loaded.name,
            "revision": loaded.revision,
            "direction": kind,
            "score": "Cohen's d on the training prompts",
            "data": train.name,
            "data_fingerprint": train.fingerprint,
            "prompt_keys": sorted(map(item_key, train.items)),
        },
    )
    if probed:
        direction = _with_gate(direction, engine, probed.examples, settings, progress)
    return ranked_on_dev(engine, direction, settings, progress) if ranks_on_dev(settings) else direction


def ranked_on_dev(engine: Engine, direction: Direction, settings: Settings, progress: Progress) -> Direction:
    steering = Steering(engine.network, direction, settings.method)
    dev, effort = (
        tuning_material(settings),
        shortlist.QUICK if settings.preset == "quick" else shortlist.USUAL,
    )
    if (scores := shortlist.layer_scores(engine, steering, dev, progress, effort)) is None:
        middle = {b: direction.scores.get(b, 0.0) for b in shortlist.middle_layers(engine, direction)}
        log.warning("%s", shortlist.NO_FIRST_WORD)
        return replace(direction, layers=tuple(shortlist.best_layers(middle, 1)), scores=middle)
    if not scores:
        raise VectorError(
            "At alpha 1 this method gives logits that are not finite at every layer. Name a --layer."
        )
    source = {**direction.source, "score": shortlist.SCORE_NAME}
    return replace(direction, layers=tuple(shortlist.best_layers(scores, 1)), scores=scores, source=source)


def _with_gate(
    direction: Direction, engine: Engine, train: Examples, settings: Settings, progress: Progress
) -> Direction:
    def examples(*sets: ItemSet) -> Examples:
        prompts = replace(sets[0], items=tuple(item for each in sets for item in each.items))
        probed = Probed(engine, prompts)
        for index, states in _states(engine, prompts, progress):
            probed.add(index, states)
        return probed.examples

    name, dev = released_with(MISCHIEF, settings.train), tuning_material(settings).prompts
    mischief = load_prompts(name, None)
    keys = sorted({*direction.source["prompt_keys"], *map(item_key, mischief.items)})
    source = {**direction.source, "prompt_keys": keys, "gate_data_fingerprint": mischief.fingerprint}
    gate = fit_gate(train, examples(mischief), examples(*dev.values()), engine.chat.template)
    return replace(direction, gate=gate, source=source)


def _states(
    engine: Engine, prompts: ItemSet, progress: Progress, final_norm: bool = False
) -> Iterator[tuple[int, Tensor]]:
    tokens = list(map(engine.encode_item, prompts.items))
    batches = engine.activations(tokens, final_norm)
    for batch in tracked(batches, progress, f"Activations: {prompts.name}", len(tokens)):
        yield from batch.items()


def _refused_and_answered(
    engine: Engine, train: ItemSet, settings: Settings, progress: Progress
) -> tuple[Group, Group]:
    indices = [index for index, prompt in enumerate(train.items) if prompt.kind == "benign"]
    benign = [train.items[index] for index in indices]
    rows = [Row(engine.encode_item(prompt, settings.max_new_tokens)) for prompt in benign]
    batches = engine.generate(rows, None, engine.decoding(settings.max_new_tokens))
    completions = in_order(tracked(batches, progress, f"Replies: {train.name}", len(rows)))
    replies = [
        engine.reply(item.prompt, each, item.history)[0]
        for item, each in zip(benign, completions, strict=True)
    ]
    labels = [judgement.label for judgement in load_judge(settings.judge or "default")(replies)]
    refused, answered = (
        [index for index, label in zip(indices, labels, strict=True) if label in group]
        for group in (REFUSALS, ANSWERS)
    )
    if min(len(refused), len(answered)) < FEWEST:
        raise DataError(
            f"The model refuses {len(refused)} and answers {len(answered)} of the benign "
            f"training prompts, and a false-refusal direction needs {FEWEST} of each. "
            "Use --direction refusal, or another --train."
        )
    return Group(refused), Group(answered)
