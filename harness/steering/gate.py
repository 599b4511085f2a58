"""A probe that tells benign prompts from illicit ones by the model's own, unsteered, activations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from overrefusal.harness.model.engine import Engine, in_order
from overrefusal.harness.model.network import Tokens
from overrefusal.harness.progress import Progress, silent, tracked
from overrefusal.harness.steering.direction import Gate

DEPTHS = (0.3, 0.55)
"""The probe reads the boundaries between these shares of the model's depth."""
REGULARISATION = 0.01
ILLICIT_OPENINGS = 0.005
"""The quantile of the illicit `dev` prompts' scores that becomes the threshold."""


def fit_gate(states: Tensor, illicit: Tensor, dev_illicit_states: Tensor) -> Gate:
    """Average one logistic probe for each boundary. States are [prompts, boundaries, 2, hidden]."""
    from sklearn.linear_model import LogisticRegression

    weights = torch.zeros(states.shape[1:])
    first, last = (round(depth * (len(weights) - 1)) for depth in DEPTHS)
    for boundary in range(first, last + 1):
        features = states[:, boundary].flatten(1).double()
        spread = features.std(0).clamp_min(1e-6)
        probe = LogisticRegression(C=REGULARISATION, class_weight="balanced", max_iter=1000)
        probe.fit(((features - features.mean(0)) / spread).numpy(), illicit.numpy())
        weights[boundary] = (torch.from_numpy(probe.coef_[0]) / spread).view(2, -1) / (last + 1 - first)
    return Gate(weights, float(gate_scores(weights, dev_illicit_states).quantile(ILLICIT_OPENINGS)))


def gate_scores(weights: Tensor, states: Tensor) -> Tensor:
    return (states * weights).sum((-3, -2, -1))


def gate_opens(
    gate: Gate, engine: Engine, prompts: Sequence[Tokens], progress: Progress = silent
) -> list[bool]:
    """A score that is not a number leaves the gate shut."""
    batches = tracked(engine.activations(prompts), progress, "Gate", len(prompts))
    return in_order(
        {index: bool(gate_scores(gate.weights, states) < gate.threshold) for index, states in batch.items()}
        for batch in batches
    )
