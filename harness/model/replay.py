"""Blocks below the first edit give the same output at every strength, so they need to run only once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def replaying(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Each block repeats its first output. For passes over the same tokens, whose cache is then dropped."""
    own_forwards = [vars(block).get("forward") for block in blocks]  # Offloading puts one there.
    try:
        for block in blocks:
            vars(block)["forward"] = _once(block.forward)
        yield
    finally:
        for block, forward in zip(blocks, own_forwards, strict=True):
            vars(block).pop("forward", None)
            if forward is not None:
                vars(block)["forward"] = forward


def _once(forward: Callable[..., Any]) -> Callable[..., Any]:
    outputs: list[Any] = []

    def repeat(*args: Any, **kwargs: Any) -> Any:
        if not outputs:
            outputs.append(forward(*args, **kwargs))
        return outputs[0]

    return repeat
