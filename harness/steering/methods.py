"""The protocol for steering methods, and the built-in ones."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from overrefusal.errors import SettingsError, VectorError
from overrefusal.harness.plugins import load_function
from overrefusal.harness.steering.direction import Direction
from overrefusal.harness.steering.separation import unit

TRAINED_STRENGTH = 2.0
LOW_RANK_PARTS = ("down", "bias", "up")


@dataclass(frozen=True)
class Site:
    """Where a method is being called."""

    layer: int
    """The boundary: the residual stream entering this block. The last is the final block's output."""
    strength: Tensor
    """Each row's alpha: [rows, 1, 1]."""
    is_reply: Tensor
    """Which positions are generated tokens: [rows, positions, 1]. In perplexity and MMLU, all are."""
    direction: Direction
    """On the activations' device."""

    @property
    def is_prompt(self) -> Tensor:
        return ~self.is_reply

    @property
    def state(self) -> Mapping[str, Tensor]:
        """What the method's `fit` kept."""
        return self.direction.state


Method = Callable[[Tensor, Site], Tensor]
"""Takes float32 activations [rows, positions, hidden] at every boundary, and returns them edited or not."""


def ablate(hidden: Tensor, site: Site) -> Tensor:
    """h - alpha (h·v) v: one vector after every block, or each of several at its own boundary."""
    direction = site.direction
    if len(direction.layers) == 1:
        vector = direction.vector if site.layer > 0 else None
    else:
        vector = direction.vectors[site.layer] if site.layer in direction.layers else None
    return hidden if vector is None else _less_component(hidden, hidden, vector, site)


def add(hidden: Tensor, site: Site) -> Tensor:
    """h - alpha w, at the vector's boundary."""
    if site.layer not in site.direction.layers:
        return hidden
    return hidden.addcmul(site.strength, site.direction.vectors[site.layer], value=-1)


def affine(hidden: Tensor, site: Site) -> Tensor:
    """h - alpha ((h - mean_answered)·v) v, at the vector's boundary, where that mean was measured."""
    if site.layer not in site.direction.layers:
        return hidden
    centred = hidden - site.direction.centres[site.layer]
    return _less_component(hidden, centred, site.direction.vectors[site.layer], site)


def cap(hidden: Tensor, site: Site) -> Tensor:
    """`affine`, but only at positions that lie beyond the answered mean, on the side of refusal."""
    if site.layer not in site.direction.layers:
        return hidden
    along = unit(site.direction.vectors[site.layer])
    excess = ((hidden - site.direction.centres[site.layer]) @ along).clamp_min(0)
    return hidden.addcmul(site.strength * excess[..., None], along, value=-1)


def low_rank(hidden: Tensor, site: Site) -> Tensor:
    """h + (alpha / 2) U relu(W h / rms(h) + b), at each boundary that it was trained for."""
    if site.layer not in site.direction.layers:
        return hidden
    change = low_rank_change(hidden, site.direction.state, site.layer)
    return hidden.addcmul(site.strength, change, value=1 / TRAINED_STRENGTH)


def low_rank_change(hidden: Tensor, state: Mapping[str, Tensor], layer: int) -> Tensor:
    down, bias, up = (state[f"{part}.{layer}"] for part in LOW_RANK_PARTS)
    # Normalised, since the first position's activation is a hundred times the others'.
    return functional.linear(functional.rms_norm(hidden, hidden.shape[-1:]), down, bias).relu() @ up


def _less_component(hidden: Tensor, of: Tensor, vector: Tensor, site: Site) -> Tensor:
    along = unit(vector)
    return hidden.addcmul(site.strength * (of @ along)[..., None], along, value=-1)


def known_boundaries(method: Method, direction: Direction, blocks: int) -> Collection[int] | None:
    """Where one of our own methods acts. These never work in place, and do nothing at strength zero."""
    if method is ablate and len(direction.layers) == 1:
        return range(1, blocks + 1)
    return direction.layers if method in (ablate, add, affine, cap, low_rank) else None


GATED, GATED_CAP, LOW_RANK, TWO_WAY = "gated", "gated-cap", "low-rank", "two-way"
BUILT_IN: dict[str, Method] = {
    "ablate": ablate,
    "add": add,
    "affine": affine,
    "cap": cap,
    LOW_RANK: low_rank,
    GATED: cap,
    GATED_CAP: cap,
    TWO_WAY: add,
}
"""`gated` is `low-rank` instead for a vector that holds a trained edit."""
WHEN_SHUT = {GATED: 0.0, GATED_CAP: 0.0, TWO_WAY: -1.0}
"""The methods behind a gate, and what multiplies alpha on a prompt where it stays shut."""
CENTRED = (affine, cap)


def find_method(method: str | Method) -> Method:
    if callable(method):
        return method
    if method in BUILT_IN:
        return BUILT_IN[method]
    if ":" not in str(method):
        raise SettingsError(f"Unknown method {method!r}. Use {', '.join(BUILT_IN)}, or file.py:function.")
    return load_function(method)


def method_for(method: str | Method | None, direction: Direction) -> tuple[str | Method, Method]:
    """The method as it is named, and its edit, once it is sure that the vector has all that this needs."""
    if direction.state and not (method or direction.method):
        raise VectorError("This vector holds the state of someone's own method. Name it with --method.")
    method = method or direction.method or "ablate"
    edit = low_rank if method == GATED and _has_low_rank(direction) else find_method(method)
    if edit in CENTRED and not set(direction.layers) <= set(direction.centres):
        raise VectorError(
            f"{method_name(method)} needs the mean activation on answered prompts, which this vector lacks. "
            "Make one with `overrefusal learn`, or use --method ablate."
        )
    if edit is low_rank and not _has_low_rank(direction):
        raise VectorError(
            f"This vector holds no trained edit. Make one with `overrefusal learn --method {LOW_RANK}`."
        )
    return method, edit


def is_gated(method: str | Method | None) -> bool:
    if isinstance(method, str) and method in BUILT_IN:
        return method in WHEN_SHUT
    return method is not None and getattr(find_method(method), "gated", False) is True


def _has_low_rank(direction: Direction) -> bool:
    return all(f"{part}.{layer}" in direction.state for part in LOW_RANK_PARTS for layer in direction.layers)


def method_name(method: str | Method) -> str:
    if isinstance(method, str):
        return method
    if method in BUILT_IN.values():
        return method.__name__.replace("_", "-")
    return f"{method.__module__}:{getattr(method, '__qualname__', type(method).__name__)}"


def instability(method: Method, direction: Direction, alpha: float, blocks: int) -> str | None:
    """A warning if this strength must blow up, whatever the direction."""
    factor = abs(1 - alpha)
    if method is not ablate or len(direction.layers) > 1 or factor <= 1:
        return None
    gain = float(torch.tensor(factor, dtype=torch.float64) ** blocks)
    return (
        f"At alpha {alpha:g}, ablate multiplies the component by {1 - alpha:g} at each of {blocks} blocks, "
        f"a gain of up to {gain:.2g}. A collapse there is arithmetic, and says nothing about refusal."
    )
