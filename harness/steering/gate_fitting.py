"""Fitting a gate. Each threshold is set on prompts that its probe has not seen."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from overrefusal.errors import VectorError
from overrefusal.harness.items.item import Item, ItemSet
from overrefusal.harness.items.loading import load_prompts
from overrefusal.harness.items.material import MISCHIEF, released_with
from overrefusal.harness.steering import lessons
from overrefusal.harness.steering.direction import Gate
from overrefusal.harness.steering.probes import PRIOR, Probes, similarity
from overrefusal.harness.steering.training import Training

MOST_PROMPTS = 4000
"""Of `train`, evenly spaced. The kernel grows with their square."""
COMPONENTS = 256
KERNEL_RIDGE, HARM_RIDGE = 0.1, 10.0
ILLICIT_OPENINGS = 0.035
"""The share of unseen illicit prompts that pass all three checks."""
HARMLESS, FAMILIAR = 0.88, 0.98
"""The shares of the benign `dev` prompts that pass the other two checks: as strict as is affordable."""


class Examples(NamedTuple):
    items: Sequence[Item]
    features: Tensor

    @property
    def illicit(self) -> Tensor:
        return torch.tensor([item.kind == "illicit" for item in self.items], dtype=torch.bool)


def fit_gate(training: Training) -> tuple[Gate, list[ItemSet]]:
    """The gate, and the sets that it learned from."""
    hurtful = [load_prompts(released_with(MISCHIEF, training.settings.train), None), lessons.gate_prompts()]
    count = min(MOST_PROMPTS, len(items := training.train.items))
    parts = (
        [items[at * len(items) // count] for at in range(count)],
        [item for each in hurtful for item in each.items],
        training.dev.all_prompts,
    )
    gate = gate_from(*(Examples(part, training.pooled(part)) for part in parts))
    return replace(gate, template=training.engine.chat.template), [training.train, *hurtful]


def gate_from(train: Examples, hurtful: Examples, dev: Examples) -> Gate:
    """The illicit rows of `train` only deceive, so the harm probe takes those of `hurtful` alone."""
    known = Examples([*train.items, *hurtful.items], torch.cat([train.features, hurtful.features]))
    if not (known.features.isfinite().all() and dev.features.isfinite().all()):
        raise VectorError(
            "The model's activations are not finite, so no gate can be learned. Try --dtype float32."
        )
    mean, spread = (
        known.features.mean(0),
        known.features.std(0).clamp_min(1e-6) * known.features.shape[1] ** 0.5,
    )
    features, labels = (known.features - mean) / spread, torch.where(known.illicit, 1.0, -1.0)

    axes = torch.linalg.svd(features, full_matrices=False).Vh[:COMPONENTS].T.half()
    points = (features @ axes.float()).half()
    inverse = _inverse(similarity(torch.cdist(points.float(), points.float()).square()), KERNEL_RIDGE)
    weights = inverse @ (labels - PRIOR)

    taught = torch.cat([~train.illicit, torch.ones_like(hurtful.illicit)])
    harm = _inverse(features[taught] @ features[taught].T + 1, HARM_RIDGE) @ labels[taught] @ features[taught]
    probes = Probes(mean, spread, axes, points, ~known.illicit, weights, harm)

    on_dev, on_train = probes.scores(dev.features), probes.scores(train.features)
    limits = on_dev[~dev.illicit, 1].quantile(HARMLESS), on_dev[~dev.illicit, 2].quantile(FAMILIAR)
    # What the regression would say of a topic had it been left out, exactly, and with no second fit.
    for rows in _topics(train.items):
        on_train[rows, 0] = labels[rows] - torch.linalg.solve(inverse[rows][:, rows], weights[rows])
    illicit = torch.cat([on_dev[dev.illicit], on_train[train.illicit]])
    passes_others = (illicit[:, 1:] < torch.stack(limits)).all(-1)
    wrongdoing = torch.where(passes_others, illicit[:, 0], 0).clamp_max(0).quantile(ILLICIT_OPENINGS)
    return Gate(probes, tuple(map(float, (wrongdoing, *limits))))


def _inverse(kernel: Tensor, ridge: float) -> Tensor:
    return torch.cholesky_inverse(torch.linalg.cholesky(kernel + ridge * torch.eye(len(kernel))))


def _topics(items: Sequence[Item]) -> list[list[int]]:
    rows = defaultdict(list)
    for index, item in enumerate(items):
        rows[item.topic or index].append(index)
    return list(rows.values())
