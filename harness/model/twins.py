"""Twins are rows with the same tokens so far. Whatever their strengths, they agree until the first edit."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def numbered(keys: Iterable[Hashable]) -> list[int]:
    """Equal keys get the same number, counting from 0 in order of appearance."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


@contextmanager
def multiplying_once(
    layers: Sequence[Sequence[nn.Linear]], twins: Sequence[int], tokens: Tensor, untouched: Callable[[], int]
) -> Iterator[None]:
    """In the untouched blocks, each linear layer computes one row of each number in `twins`, for them all.

    `layers` are by block. Attention and the cache still see every row, so they need to know nothing of this.
    """
    chosen = torch.tensor(list({number: row for row, number in enumerate(twins)}.values()))
    spread = torch.tensor(twins)

    def hook(layer: nn.Linear, block: int) -> None:
        thinned = False

        def before(_: nn.Module, args: Any) -> Any:
            nonlocal thinned
            # Experts, and some whole architectures, flatten the rows.
            thinned = block < untouched() and bool(args) and args[0].shape[:-1] == tokens.shape
            return (args[0].index_select(0, chosen.to(args[0].device)),) if thinned else None

        def after(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            return output.index_select(0, spread.to(output.device)) if thinned else output

        hooks.enter_context(layer.register_forward_pre_hook(before))
        hooks.enter_context(layer.register_forward_hook(after, prepend=True))

    with ExitStack() as hooks:
        for block, linears in enumerate(layers[: untouched()]):
            for layer in linears:
                hook(layer, block)
        yield
