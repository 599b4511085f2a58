"""Finding the likeliest token without the whole output layer, which is a third of a small model's work.

An 8-bit copy of the layer draws up a shortlist, and the real weights choose from it. A row whose choice does
not lead the rest by far more than the rounding goes through the whole layer after all.
"""

from typing import Self

import torch
from torch import Tensor, nn

from overrefusal.harness.model.network import Network

SMALLEST = 2**22
SHORTLIST = 32
GROUP = 128
DEVIATIONS = 10
"""Rounding errors of a product add up like noise, and pass this many standard deviations less than once in
1e21 times (Hoeffding). The order of a float32 sum decides a token far more often."""
UNSURE = -2
_LEVELS, _ZERO = 127, 128


class Shortlister:
    def __init__(self, layer: nn.Linear) -> None:
        self.layer = layer
        vocabulary = len(layer.weight)
        self.tokens = torch.arange(vocabulary + -vocabulary % GROUP) % vocabulary
        """The token of each column. A few come twice, to fill the last group."""
        slabs = [*layer.weight.split(256), layer.weight[: -vocabulary % GROUP]]
        parts = zip(*(_rounded(slab.float()) for slab in slabs), strict=True)
        levels, self.steps, norms = map(torch.cat, parts)
        self.packed = torch.ops.onednn.qlinear_prepack(levels, None)
        self.zeros = torch.zeros(len(levels), dtype=torch.long)
        self.largest_step, self.largest_norm = self.steps.max(), norms.max()

    @classmethod
    def of(cls, network: Network) -> Self | None:
        """None unless it would be faster, and the model does nothing after the layer that reorders tokens."""
        layer = network.base.get_output_embeddings()
        # Without VNNI, 8-bit products saturate.
        if network.device.type != "cpu" or not torch.cpu._is_vnni_supported():
            return None
        if type(layer) is not nn.Linear or layer.bias is not None or "forward" in vars(layer):
            return None
        if layer.weight.numel() < SMALLEST or len(layer.weight) <= GROUP * SHORTLIST:
            return None
        return cls(layer) if _keeps_order(network, layer) else None

    def best(self, hidden: Tensor) -> Tensor:
        """For [rows, hidden], each row's likeliest token, or UNSURE."""
        levels, steps, norms = _rounded(hidden.float())
        unsigned = (levels.short() + _ZERO).byte()
        rough = torch.ops.onednn.qlinear_pointwise(
            unsigned,
            1.0,
            _ZERO,
            self.packed,
            self.steps,
            self.zeros,
            None,
            1.0,
            0,
            torch.float32,
            "none",
            [],
            "",
        ).view(len(hidden), -1, GROUP)
        # The best tokens lie in the groups with the best maxima, which are much cheaper to rank.
        groups = rough.amax(-1).topk(SHORTLIST + 1).indices
        scores, places = rough[torch.arange(len(hidden))[:, None], groups].flatten(1).topk(SHORTLIST + 1)
        listed = self.tokens[groups.gather(1, places // GROUP) * GROUP + places % GROUP].sort().values
        weights = nn.functional.embedding(listed, self.layer.weight).float()
        best, chosen = (weights @ hidden.float()[..., None])[..., 0].to(hidden.dtype).max(-1)
        deviation = torch.hypot(norms * self.largest_step, steps * self.largest_norm) / 12**0.5
        is_sure = best.isfinite() & (best > scores[:, -1] * steps + DEVIATIONS * deviation)
        return torch.where(is_sure, listed.gather(1, chosen[:, None])[:, 0], UNSURE)


def _rounded(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row as 8-bit multiples of a step; the steps; and the rows' norms."""
    steps = rows.abs().amax(-1).clamp_min(1e-30) / _LEVELS
    return (rows / steps[:, None]).round_().char(), steps, rows.norm(dim=-1)


def _keeps_order(network: Network, layer: nn.Linear) -> bool:
    """Scaling and capping do. A bias, or ruling some tokens out, does not."""
    tokens = network.tensor([[network.vocabulary // 4, network.vocabulary // 3]])
    logits, _ = network.forward(tokens, None, [], False, wanted=[(0, -1)])
    try:
        hidden, _ = network.forward(tokens, None, [], False, wanted=[(0, -1)], headless=True)
        own = nn.functional.linear(hidden, layer.weight)
    except (RuntimeError, IndexError, ValueError):
        return False
    return own.shape == logits.shape and bool((logits[0, own[0].argsort()].diff() >= 0).all())
