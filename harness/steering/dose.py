"""A strength as a share of the residual's norm, which compares across models as alpha does not."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from overrefusal.harness.model.engine import Engine
from overrefusal.harness.model.network import Row, Tokens
from overrefusal.harness.steering.edit import Steering


class Dosimeter:
    def __init__(self, engine: Engine, prompts: Sequence[Tokens]) -> None:
        self.streams: list[tuple[int, Tensor]] = []

        def keep(hidden: Tensor, layer: int) -> Tensor:
            self.streams.append((layer, hidden.float().clone()))
            return hidden

        with engine.network.visiting(keep):
            for tokens in prompts:
                engine.logits(Row(tokens), None)

    @torch.no_grad()
    def dose(
        self, steering: Steering, strength: float, as_reply: Sequence[bool] = (False, True)
    ) -> float | None:
        """The edit's mean norm over the unsteered stream's, at the boundary where that is largest."""
        totals: dict[tuple[int, bool], Tensor] = {}
        for layer, hidden in self.streams:
            for is_reply in as_reply:
                edit = steering(hidden, layer, torch.tensor([strength]), torch.tensor(is_reply)) - hidden
                # The first position's norm is a hundred times the others'. Blocks may be on several GPUs.
                norms = torch.stack([values[..., 1:, :].norm(dim=-1).sum() for values in (edit, hidden)])
                totals[layer, is_reply] = totals.get((layer, is_reply), 0) + norms.cpu()
        dose = float(torch.stack([edit / stream for edit, stream in totals.values()]).max())
        return dose if math.isfinite(dose) else None
