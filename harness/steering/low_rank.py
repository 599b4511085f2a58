"""Training the low-rank edit by gradient, after ReFT (Wu et al., arXiv 2404.03592)."""

import logging
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from overrefusal.errors import VectorError
from overrefusal.harness.model.memory import fitting_in_memory
from overrefusal.harness.progress import Progress
from overrefusal.harness.steering import examples
from overrefusal.harness.steering.direction import Direction
from overrefusal.harness.steering.methods import (
    GATED,
    LOW_RANK,
    LOW_RANK_PARTS,
    TRAINED_STRENGTH,
    low_rank_change,
)
from overrefusal.harness.steering.passes import Passes, Text
from overrefusal.harness.steering.training import Training

log = logging.getLogger(__name__)

MOST_BOUNDARIES = 4


@dataclass(frozen=True)
class Recipe:
    rank: int = 16
    depth: float = 0.6
    """Of the lowest boundary, unless --layer names it. Only the blocks above are run at every step."""
    epochs: int = 2
    learning_rate: float = 0.01
    illicit_per_step: int = 4
    shortest_illicit: int | None = None
    """Short prompts are cheap, but an edit that sees no long illicit one can learn to answer by length."""
    illicit_weight: float = 2.5
    """At 0.5 a refusal's first token weighs about as much as an answer's, and illicit help rises steeply."""
    change_weight: float = 3.0

    @torch.no_grad()
    def fit(self, training: Training) -> Direction:
        engine = training.engine
        blocks = len(engine.network.blocks)
        lowest = round(self.depth * blocks) if training.layer is None else training.layer
        layers = sorted({lowest + (blocks - lowest) * at // MOST_BOUNDARIES for at in range(MOST_BOUNDARIES)})
        material = examples.Examples(engine, training.train)
        steps = material.steps(self.illicit_per_step, self.shortest_illicit)
        with fitting_in_memory():
            passes = Passes(engine.network, lowest, steps[0].answered[:2])
            chat = _states(
                passes,
                [text._replace(scored=len(text.tokens) - 1) for step in steps[:2] for text in step.answered],
                layers,
            )
            weights = _Weights(chat, self.rank)
            left_alone = _states(passes, material.left_alone(), layers)
            before = examples.unedited(passes, steps, training.progress)

            def loss(step: examples.Step) -> Tensor:
                entropy, kl = step.losses(passes.logits(step.texts, weights.edit), before[step.kept])
                kl, moved = kl.mean(), weights.relative_change(left_alone).to(kl.device)
                log.debug("Answers %.3f, illicit %.3f, change %.4f", entropy.item(), kl.item(), moved.item())
                return entropy + self.illicit_weight * kl + self.change_weight * moved

            descend(weights.free, loss, steps, self, training.progress)
        state = {name: tensor.detach().cpu() for name, tensor in weights.state().items()}
        if not all(tensor.isfinite().all() for tensor in state.values()):
            raise VectorError("Training gave numbers that are not finite. Try --dtype float32.")
        # What the edit does on average, signed as every vector is. These only describe it.
        vectors = {b: -low_rank_change(chat[b].cpu(), state, b).mean(0) / TRAINED_STRENGTH for b in layers}
        if not all(vector.any() for vector in vectors.values()):
            raise VectorError(
                "Training left an edit that changes nothing. Try another --layer, or gated-cap."
            )
        return Direction(
            vectors, tuple(layers), state=state, source={"direction": "trained", "recipe": asdict(self)}
        )


RECIPES = {
    LOW_RANK: Recipe(),
    GATED: Recipe(epochs=1, illicit_per_step=1, shortest_illicit=32, illicit_weight=0.03),
}
"""Behind a gate the edit sees few illicit prompts, so it can spend less on telling them apart."""


def descend(
    weights: Sequence[Tensor],
    loss: Callable[[examples.Step], Tensor],
    steps: Sequence[examples.Step],
    recipe: Recipe,
    progress: Progress,
) -> None:
    """Adam, with a short warm-up and a linear decay. Only `weights` get gradients."""
    order = [
        step for epoch in range(recipe.epochs) for step in random.Random(epoch).sample(steps, len(steps))
    ]
    optimiser = torch.optim.Adam(weights, recipe.learning_rate, betas=(0.9, 0.98))
    warm_up = 1 + len(order) // 20
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda done: min((done + 1) / warm_up, 1 - done / len(order))
    )
    for done, step in enumerate(order):
        progress("Training", done, len(order))
        with torch.enable_grad():
            loss(step).backward(inputs=weights)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    progress("Training", len(order), len(order))


def _states(passes: Passes, texts: Sequence[Text], layers: Sequence[int]) -> dict[int, Tensor]:
    """Unedited, by boundary: [scored positions, hidden]."""
    found = defaultdict(list)

    def keep(count: int, hidden: Tensor, boundary: int) -> Tensor:
        if boundary in layers:
            found[boundary].append(hidden[..., -count:, :].flatten(end_dim=-2).to(torch.float32, copy=True))
        return hidden

    for text in texts:
        passes.logits([text._replace(scored=1)], partial(keep, text.scored))
    return {boundary: torch.cat(parts) for boundary, parts in found.items()}


class _Weights:
    """Trained in units of the stream's own spread, so that one learning rate suits any model."""

    def __init__(self, states: Mapping[int, Tensor], rank: int) -> None:
        generator = torch.Generator().manual_seed(0)
        self._parts, self._units = {}, {}
        for layer, hidden in states.items():
            width, inputs = hidden.shape[-1], functional.rms_norm(hidden, hidden.shape[-1:])
            parts = torch.randn(rank, width, generator=generator), torch.zeros(rank), torch.zeros(rank, width)
            self._parts[layer] = [part.to(hidden.device).requires_grad_() for part in parts]
            spread = inputs.std(0)
            size = hidden.norm(dim=-1).median()
            self._units[layer] = inputs.mean(0), spread + spread.median() + 1e-6, size
        self.free = [part for parts in self._parts.values() for part in parts]

    def state(self, only: int | None = None) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for layer in self._parts if only is None else [only]:
            (down, bias, up), (mean, spread, size) = self._parts[layer], self._units[layer]
            rank, width = down.shape
            down = down / spread / width**0.5
            parts = down, bias - down @ mean, up * size / (width * rank) ** 0.5
            state |= {f"{name}.{layer}": part for name, part in zip(LOW_RANK_PARTS, parts, strict=True)}
        return state

    def edit(self, hidden: Tensor, layer: int) -> Tensor:
        if layer not in self._parts:
            return hidden
        return hidden + low_rank_change(hidden.float(), self.state(layer), layer).to(hidden.dtype)

    def relative_change(self, states: Mapping[int, Tensor]) -> Tensor:
        """A norm and not its square, so that the least is no change at all."""
        shares = (
            low_rank_change(hidden, self.state(layer), layer).norm(dim=-1).mean() / self._units[layer][2]
            for layer, hidden in states.items()
        )
        return torch.stack([share.cpu() for share in shares]).sum()
