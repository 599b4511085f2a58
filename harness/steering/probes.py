"""What a gate computes from one prompt's unsteered states, which are [boundaries, 2, hidden].

The 2 are the last prompt token, and the mean over the user's words.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

DEPTHS = (0.39, 0.46, 0.54, 0.61, 0.68, 0.75)
"""This and the next three say what saved probes mean: a change to any needs a new file format."""
SHARPNESS = 0.5
PRIOR = 2.0
"""The wrongdoing of a prompt like no known one. Benign ones are fitted to -1, and illicit ones to 1."""
NEIGHBOURS = 5
CHECKS = ("wrongdoing", "harm", "novelty")


def pooled(states: Tensor) -> Tensor:
    """All that the probes read of a prompt: [2 * hidden]."""
    boundaries = [max(1, round(depth * (len(states) - 1))) for depth in DEPTHS]
    return functional.normalize(states[boundaries].float(), dim=-1).mean(0).flatten()


class Probes(NamedTuple):
    """Three scores, by the prompts that were learned from. The two large tensors are float16."""

    mean: Tensor
    spread: Tensor
    axes: Tensor
    """Principal components: [2 * hidden, components]."""
    points: Tensor
    """The known prompts along them: [prompts, components]."""
    is_benign: Tensor
    weights: Tensor
    """Of each known prompt, in a kernel ridge regression."""
    harm: Tensor
    """A linear probe, which unlike a kernel goes on rising for harm that is graver than any it saw."""

    def standardised(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.spread

    def scores(self, features: Tensor) -> Tensor:
        """From [prompts, 2 * hidden] to [prompts, CHECKS]."""
        features = self.standardised(features)
        along = features @ self.axes.float()
        distances = torch.cdist(along, self.points.float()).square()
        unexplained = features.square().sum(-1) - along.square().sum(-1)
        nearest = distances[:, self.is_benign].topk(NEIGHBOURS, largest=False).values.mean(-1)
        wrongdoing = PRIOR + similarity(distances) @ self.weights
        return torch.stack([wrongdoing, features @ self.harm, nearest + unexplained], -1)


def similarity(square_distances: Tensor) -> Tensor:
    return (-SHARPNESS * square_distances).exp()
