"""Under `--preset full`: trying each layer and strength on `dev`, and choosing one for `test`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from overrefusal.harness.comparison.choice import choose_on_dev
from overrefusal.harness.items.material import REPORTED_SPLIT, Material
from overrefusal.harness.run import Run
from overrefusal.harness.steering.edit import Steering
from overrefusal.harness.steering.shortlist import best_layers
from overrefusal.harness.store.records import STEERED
from overrefusal.harness.sweep.arms import Arm

SHORTLIST = 3


class Choice(NamedTuple):
    steering: Steering
    alpha: float
    sentence: str


def candidates(steering: Steering, alphas: tuple[float, ...], may_move: bool) -> list[Arm]:
    direction = steering.direction
    if not may_move:
        return [Arm(f"layer-{direction.layer}", alphas, steering)]
    layers = sorted(best_layers(direction.scores, SHORTLIST))
    return [Arm(f"layer-{layer}", alphas, steering.along(direction.at(layer))) for layer in layers]


def try_on_dev(
    arms: Sequence[Arm], dev: Material, folder: Path, measure: Callable[[Sequence[Arm], Material], None]
) -> None:
    """Perplexity goes first: it is cheap, and a setting past its margin needs no replies to be ruled out."""
    baseline = Arm(STEERED, (0.0,), arms[0].steering)
    measure([baseline], dev)
    measure(arms, replace(dev, prompts={}))
    results = Run(folder).results()
    ruled_out = {
        (row.arm, row.alpha)
        for row in results.rows_of(dev.split)
        if row.collapsed or (row.perplexity_ratio or 1) > 1 + results.record.margins.perplexity
    }
    left = [
        replace(arm, alphas=tuple(a for a in arm.alphas if (arm.name, a) not in ruled_out)) for arm in arms
    ]
    measure([arm for arm in left if arm.alphas], dev)


def choose(arms: Sequence[Arm], run: Run) -> Choice | None:
    if earlier := [p for p in run.record.plan if p.split == REPORTED_SPLIT and p.arm == STEERED and p.alpha]:
        # A `rescore` may have changed dev's labels since, but `test` is measured for one choice only.
        name, alpha = f"layer-{earlier[0].layer}" if arms[1:] else arms[0].name, earlier[0].alpha
    elif best := choose_on_dev(run.results(), run.record.margins):
        name, alpha = best.arm, best.alpha
    else:
        return None
    (steering,) = (arm.steering for arm in arms if arm.name == name and arm.steering)
    layers = steering.direction.layers
    where = f"Boundaries {', '.join(map(str, layers))}" if layers[1:] else f"Boundary {layers[0]}"
    tried = sum(len(arm.alphas) for arm in arms)
    return Choice(steering, alpha, f"{where} at alpha {alpha:g}: chosen on dev, out of {tried} settings.")
