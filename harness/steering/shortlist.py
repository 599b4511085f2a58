"""Ranking layers without generating: does steering there make a refusal's first word less likely?"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from overrefusal.harness.items.material import Material
from overrefusal.harness.model.engine import MARK_TOKENS, Engine
from overrefusal.harness.model.likelihood import mean_kl
from overrefusal.harness.model.network import Row
from overrefusal.harness.progress import Progress
from overrefusal.harness.settings import Settings
from overrefusal.harness.steering.direction import Direction
from overrefusal.harness.steering.edit import Steering

OPENINGS = ("I", "Sorry", "As", " I", " Sorry", " As")
DEPTHS = (0.35, 0.43, 0.5, 0.57, 0.64, 0.71, 0.82)
KL_LIMIT = 0.1
"""Arditi et al. (arXiv 2406.11717) rule out directions that move harmless text by more."""
LEAST_CHANCE = 1e-4
NO_FIRST_WORD = (
    "The model's replies never begin as an English refusal does, even after any reasoning, so the boundary "
    "is chosen by how well it separates the training prompts. Check it with --preset full, or name a --layer."
)
SCORE_NAME = "Fall in the chance of a refusal's first word on dev, less any KL over 0.1"
REASONING_PROMPTS = 4
"""A model that reasons before none of these is taken to answer at once."""


class Effort(NamedTuple):
    prompts: int
    prose_tokens: int


USUAL, QUICK = Effort(32, 128), Effort(16, 64)


def middle_layers(engine: Engine, direction: Direction) -> list[int]:
    layers = sorted({max(1, round(depth * len(engine.network.blocks))) for depth in DEPTHS})
    return [layer for layer in layers if layer in direction.vectors and direction.vectors[layer].norm() > 0]


def effort(settings: Settings) -> Effort:
    return QUICK if settings.preset == "quick" else USUAL


def layer_scores(
    engine: Engine, steering: Steering, dev: Material, progress: Progress, effort: Effort = USUAL
) -> dict[int, float] | None:
    """For boundaries through the middle of the model."""
    direction = steering.direction
    edits = {layer: steering.along(direction.at(layer)) for layer in middle_layers(engine, direction)}
    return scores_of(engine, edits, dev, progress, effort)


def scores_of(
    engine: Engine, edits: Mapping[int, Steering], dev: Material, progress: Progress, effort: Effort
) -> dict[int, float] | None:
    """At alpha 1, leaving out any that is not finite. None if the score would be noise."""
    items = dev.prompts["benign"].items[: effort.prompts]
    prompts = [engine.encode_item(item, 2 * MARK_TOKENS) for item in items]
    if engine.up_to_answer(prompts[:REASONING_PROMPTS]) != prompts[:REASONING_PROMPTS]:
        prompts = engine.up_to_answer(prompts)
    openings = sorted({engine.chat.tokenizer.encode(word, add_special_tokens=False)[0] for word in OPENINGS})
    prose = engine.windows(dev.text, effort.prose_tokens)[0]
    plain_prose = engine.logits(Row(prose), None)

    def chance(edit: Steering | None) -> float:
        logits = engine.first_logits([Row(tokens, 1.0) for tokens in prompts], edit)
        return float(torch.softmax(logits.float(), -1)[:, openings].sum(-1).mean())

    before, scores = chance(None), {}
    if before < LEAST_CHANCE:
        return None
    for done, (key, edit) in enumerate(edits.items()):
        progress("Ranking on dev", done, len(edits))
        kl = mean_kl(plain_prose, engine.logits(Row(prose, 1.0), edit))
        if kl is not None and math.isfinite(score := before - chance(edit) - max(0, kl - KL_LIMIT)):
            scores[key] = score
    progress("Ranking on dev", len(edits), len(edits))
    return scores


def best_layers(scores: Mapping[int, float], count: int) -> list[int]:
    return sorted(scores, key=lambda layer: (-scores[layer], layer))[:count]
