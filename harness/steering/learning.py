"""Learning all that a method needs: a direction or a state of its own, its boundary, and any gate."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from overrefusal.errors import OverrefusalError, SettingsError, VectorError
from overrefusal.harness.items.item import ItemSet
from overrefusal.harness.items.material import (
    item_key,
    refuse_overlap,
    reported_prompts,
    training_prompts,
    tuning_material,
)
from overrefusal.harness.model.engine import Engine
from overrefusal.harness.model.loading import Loaded, load
from overrefusal.harness.options import typed_like
from overrefusal.harness.progress import Progress
from overrefusal.harness.settings import Settings
from overrefusal.harness.steering import Direction, read_vector, shortlist
from overrefusal.harness.steering.edit import Steering
from overrefusal.harness.steering.examples import has_answers
from overrefusal.harness.steering.gate_fitting import fit_gate
from overrefusal.harness.steering.low_rank import RECIPES
from overrefusal.harness.steering.methods import (
    BUILT_IN,
    GATED,
    GATED_CAP,
    LOW_RANK,
    find_method,
    method_name,
)
from overrefusal.harness.steering.training import Training

log = logging.getLogger(__name__)

Fit = Callable[[Training], Direction | Iterable[Direction]]
"""A method's attribute `fit`. Of several directions, one is chosen on `dev`."""

TRAINED = "trained"


@dataclass(frozen=True)
class _LearnCall(Settings):
    model: Any


@typed_like(_LearnCall, Settings)
def learn(model: Any, **options: Any) -> Direction:
    """Learn what the method needs from `train`, choosing on `dev`.

    Prompts of the sets that a sweep with these options would evaluate are refused as training data.
    """
    settings = Settings.resolve(options)
    find_fit(settings)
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


def find_fit(settings: Settings) -> Fit | None:
    """None for a method that needs only a difference of means."""
    method = find_method(settings.method or "ablate")
    if direction_kind(settings) == TRAINED:
        return RECIPES[method_name(settings.method or method)].fit
    fit: Fit | None = getattr(method, "fit", None)
    return fit


def direction_kind(settings: Settings) -> str:
    can_train = has_answers(settings.train) and not settings.direction
    if settings.method in (LOW_RANK, BUILT_IN[LOW_RANK]):
        if not can_train:
            raise SettingsError(
                f"{LOW_RANK} is trained on answers that were written for `train`. "
                "Leave out --train and --direction, or use another --method."
            )
        return TRAINED
    if settings.method == GATED and can_train:
        return TRAINED
    return settings.direction or ("false-refusal" if settings.method in (GATED, GATED_CAP) else "refusal")


def learn_from(loaded: Loaded, train: ItemSet, settings: Settings, progress: Progress) -> Direction:
    engine, fit = loaded.engine, find_fit(settings)
    training = Training(engine, train, settings, progress)
    # The reference protocol takes the layer that separates best in-sample, which wording alone can do.
    ranks_layers = not fit and settings.layer is None and not settings.follows_reference
    if ranks_layers or training.has_gate:
        training.check_dev_is_apart()
    candidates = _fitted(fit, training) if fit else [training.direction(direction_kind(settings))]
    source: dict[str, Any] = {
        "model": loaded.name,
        "revision": loaded.revision,
        "data": train.name,
        "data_fingerprint": train.fingerprint,
        "prompt_keys": sorted(map(item_key, train.items)),
    }
    if "dev" in vars(training):
        source["read_dev"] = True
    gate = None
    if training.has_gate:
        gate, seen = fit_gate(training)
        source["prompt_keys"] = sorted({item_key(item) for each in seen for item in each.items})
        source["gate_data"] = {each.name: each.fingerprint for each in seen}
    name = method_name(settings.method) if settings.method else None
    candidates = [
        replace(
            each,
            method=name if name in BUILT_IN and (isinstance(settings.method, str) or fit) else None,
            gate=gate or each.gate,
            source={**each.source, **source},
        )
        for each in candidates
    ]
    if ranks_layers:
        return ranked_on_dev(engine, candidates[0], settings, progress)
    return _best_on_dev(candidates, training)


def ranked_on_dev(engine: Engine, direction: Direction, settings: Settings, progress: Progress) -> Direction:
    steering = Steering(engine.network, direction, settings.method)
    dev, effort = tuning_material(settings), shortlist.effort(settings)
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


def _best_on_dev(candidates: list[Direction], training: Training) -> Direction:
    engine, settings = training.engine, training.settings
    edits = {
        number: Steering(engine.network, each, settings.method) for number, each in enumerate(candidates)
    }
    if len(candidates) == 1:
        return candidates[0]
    scores = shortlist.scores_of(engine, edits, training.dev, training.progress, shortlist.effort(settings))
    if not scores:
        raise VectorError(
            f"The {len(candidates)} candidates cannot be scored by a refusal's first word on this model. "
            "Have `fit` choose one itself, on `training.dev`."
        )
    (best,) = shortlist.best_layers(scores, 1)
    about = {"score": shortlist.SCORE_NAME, "candidates": [scores.get(number) for number in edits]}
    return replace(candidates[best], source={**candidates[best].source, **about})


def _fitted(fit: Fit, training: Training) -> list[Direction]:
    name = method_name(training.settings.method or "")
    with _leaving_the_model(training.engine, name):
        try:
            found = fit(training)
            candidates = list(found) if isinstance(found, Iterator | list | tuple) else [found]
        except OverrefusalError:
            raise
        except Exception as error:
            raise SettingsError(
                f"Fitting the method {name} failed with {error!r}. It is called as fit(training)."
            ) from error
    directions = [each for each in candidates if isinstance(each, Direction)]
    if not directions or len(directions) < len(candidates):
        raise SettingsError(
            f"The `fit` of {name} gave {', '.join(type(each).__name__ for each in candidates) or 'nothing'}. "
            "It must return a Direction, or yield several, with any tensors in their `state`."
        )
    # Scores by boundary would invite a move to one that it was not fitted for.
    return [
        replace(each, scores={}, source={k: v for k, v in each.source.items() if k != "score"})
        for each in directions
    ]


@contextmanager
def _leaving_the_model(engine: Engine, name: str) -> Iterator[None]:
    """A `fit` that changed the weights, or left a hook, would change the baseline too."""
    network = engine.network
    modes = {module: module.training for module in network.model.modules()}

    @torch.no_grad()
    def logits() -> Tensor:
        network.model.eval()
        return network.forward(network.tensor([engine.chat.encode("Why?")]), None, [], False)[0]

    try:
        before = logits()
        yield
        if not logits().allclose(before, 10 * torch.finfo(before.dtype).eps, 1e-4, equal_nan=True):
            raise SettingsError(
                f"The `fit` of {name} changed the model. Keep what it learns in the Direction's `state`, "
                "and remove its hooks. To measure changed weights, save them and use `compare`."
            )
    finally:
        for module, mode in modes.items():
            module.training = mode
