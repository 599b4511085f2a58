"""Weights laid out for the CPU's matrix kernels, which is much faster at the sizes that decoding uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from overrefusal.harness.model.memory import free_bytes

SMALLEST = 2**16
"""Below this many weights a call costs more than it saves."""


class PackedWeights:
    """Copies, so that the model's own parameters never change. Skipped when memory is short."""

    def __init__(self, model: nn.Module, but: nn.Module | None = None) -> None:
        dtypes = [torch.float32]
        if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            dtypes.append(torch.bfloat16)
        layers = [
            layer
            for layer in model.modules()
            if type(layer) is nn.Linear
            and "forward" not in vars(layer)  # Offloading puts its own there.
            and layer is not but
            and layer.weight.device.type == "cpu"
            and layer.weight.dtype in dtypes
            and layer.weight.numel() >= SMALLEST
        ]
        size = sum(layer.weight.nbytes for layer in layers)
        if not torch.backends.mkldnn.is_available() or 2 * size > free_bytes(torch.device("cpu")):
            layers = []
        self.weights = {
            layer: torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 128) for layer in layers
        }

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
