"""Directions from two groups of activations. Every tensor here is [prompts, boundaries, hidden] or less."""

import torch
from torch import Tensor

FLOOR = 1e-8


def difference_of_means(towards: Tensor, away: Tensor) -> Tensor:
    return towards.mean(0) - away.mean(0)


def unit(vectors: Tensor) -> Tensor:
    normalised: Tensor = vectors / vectors.norm(dim=-1, keepdim=True).clamp_min(FLOOR)
    return normalised


def orthogonal(vectors: Tensor, to: Tensor) -> Tensor:
    return vectors - (vectors * unit(to)).sum(-1, keepdim=True) * unit(to)


def partly_orthogonal(vectors: Tensor, to: Tensor, share: float) -> Tensor:
    return vectors.lerp(orthogonal(vectors, to), share)


def cohens_d(towards: Tensor, away: Tensor, vectors: Tensor) -> Tensor:
    return signed_d(towards, away, vectors).abs()


def signed_d(towards: Tensor, away: Tensor, vectors: Tensor) -> Tensor:
    """How far the first group lies beyond the second along each boundary's vector, in pooled deviations."""
    first, second = ((states * unit(vectors)).sum(-1) for states in (towards, away))
    squares = sum(((group - group.mean(0)) ** 2).sum(0) for group in (first, second))
    pooled = torch.sqrt(torch.as_tensor(squares) / (len(first) + len(second) - 2))
    return (first.mean(0) - second.mean(0)) / pooled.clamp_min(FLOOR)
