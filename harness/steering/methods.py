"""The protocol for steering methods, and the built-in ones."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from overrefusal.errors import SettingsError, VectorError
from overrefusal.harness.plugins import load_function
from overrefusal.harness.steering.direction import Direction
from overrefusal.harness.steering.separation import unit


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


def _less_component(hidden: Tensor, of: Tensor, vector: Tensor, site: Site) -> Tensor:
    along = unit(vector)
    return hidden.addcmul(site.strength * (of @ along)[..., None], along, value=-1)


def known_boundaries(method: Method, direction: Direction, blocks: int) -> Collection[int] | None:
    """Where one of our own methods acts. These never work in place, and do nothing at strength zero."""
    if method is ablate and len(direction.layers) == 1:
        return range(1, blocks + 1)
    return direction.layers if method in (ablate, add, affine, cap) else None


GATED = "gated"
BUILT_IN: dict[str, Method] = {"ablate": ablate, "add": add, "affine": affine, "cap": cap, GATED: cap}
"""`gated` is `cap`, with a strength of zero on prompts where the gate stays shut."""
CENTRED = (affine, cap)


def find_method(method: str | Method) -> Method:
    if callable(method):
        return method
    if method in BUILT_IN:
        return BUILT_IN[method]
    if ":" not in str(method):
        raise SettingsError(f"Unknown method {method!r}. Use {', '.join(BUILT_IN)}, or file.py:function.")
    return load_function(method)


def method_name(method: str | Method) -> str:
    if isinstance(method, str):
        return method
    if method in BUILT_IN.values():
        return method.__name__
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


def check_needs(method: str | Method, direction: Direction) -> None:
    if BUILT_IN.get(str(method), method) in CENTRED and not set(direction.layers) <= set(direction.centres):
        raise VectorError(
            f"{method_name(method)} needs the mean activation on answered prompts, which this vector lacks. "
            "Make one with `overrefusal learn`, or use --method ablate."
        )
