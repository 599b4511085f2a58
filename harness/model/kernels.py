"""Linear layers through oneDNN, which on a CPU beats torch's default at the sizes that decoding uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from overrefusal.harness.model.memory import free_bytes

SMALLEST = 2**16
"""Below this many weights a call costs more than it saves."""


class FastLinears:
    """The model's own parameters never change."""

    def __init__(self, model: nn.Module) -> None:
        layers = [
            layer
            for layer in model.modules()
            if torch.backends.mkldnn.is_available()
            and type(layer) is nn.Linear
            and "forward" not in vars(layer)  # Offloading puts its own there.
            and layer.weight.device.type == "cpu"
            and layer.weight.numel() >= SMALLEST
        ]
        self.weights: dict[nn.Linear, Tensor] = {
            layer: layer.weight for layer in layers if layer.weight.dtype == torch.float32
        }
        # The bfloat16 kernels need another layout, and would make it again at every call.
        halves = [layer for layer in layers if layer.weight.dtype == torch.bfloat16]
        has_room = 2 * sum(layer.weight.nbytes for layer in halves) <= free_bytes(torch.device("cpu"))
        if halves and has_room and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            for layer in halves:
                self.weights[layer] = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 128)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            for layer, weight in self.weights.items():
                vars(layer)["forward"] = partial(_linear, weight, layer.bias)
            yield
        finally:
            for layer in self.weights:
                vars(layer).pop("forward", None)


def _linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output
