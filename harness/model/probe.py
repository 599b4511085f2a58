"""Checking that a model can be measured, and choosing the fastest path that gives its plain logits."""

import logging
import random

import torch
from torch import Tensor

from overrefusal.errors import ModelError
from overrefusal.harness.model.blocks import visiting
from overrefusal.harness.model.decoders import (
    Decoder,
    PaddedDecoder,
    PlainDecoder,
    UnpaddedDecoder,
    compacted,
)
from overrefusal.harness.model.generation import decoder_groups
from overrefusal.harness.model.likelihood import last_logits
from overrefusal.harness.model.network import Edit, Network, Row

log = logging.getLogger(__name__)

STEPS = 2
METHOD_POSITIONS = 128


def check_model(network: Network) -> None:
    """One pass over two rows that differ only in their last token."""
    name, width = type(network.base).__name__, network.config.hidden_size
    shapes: list[torch.Size] = []

    def note(hidden: Tensor, _: int) -> Tensor:
        shapes.append(hidden.shape)
        return hidden

    first, second = network.vocabulary // 4, network.vocabulary // 3
    tokens = network.tensor([[first, second, first], [first, second, second]])
    with visiting(network.blocks, note):
        logits, _ = network.forward(tokens, None, [], False)
    if not shapes or any(shape[-3:-2] != (len(tokens),) or shape[-1] != width for shape in shapes):
        raise ModelError(
            f"The blocks found in {name} do not pass on a stream of shape [rows, positions, {width}]. "
            "Name the right ones with --blocks."
        )
    if _error(*_comparable(logits[:, -2])) > _tolerance(network):
        raise ModelError(
            f"{name} reads ahead in its input, so its likelihoods would mean nothing. "
            "Use a causal (decoder-only) language model."
        )


def choose_path(network: Network, edit: Edit | None) -> type[Decoder]:
    if edit is not None and _depends_on_position(network, edit):
        return PlainDecoder
    draw = random.Random(0)

    def some(count: int) -> tuple[int, ...]:
        return tuple(draw.randrange(network.vocabulary // 8, network.vocabulary // 2) for _ in range(count))

    opening, reply = some(3), some(STEPS)
    rows = [Row(opening + some(own), strength) for own, strength in [(2, 0), (2, 0.5), (2, 0.25), (7, 0.5)]]
    rows.append(rows[0]._replace(strength=0.75))
    expected = _trace(PlainDecoder, network, edit, rows, reply)
    for path in (PaddedDecoder, UnpaddedDecoder):
        try:
            found = _trace(path, network, edit, rows, reply)
            error = max(_error(found[key], plain) for key, plain in expected.items())
        except Exception as failure:  # An architecture that cannot take a path may say so in any way.
            log.debug("Not using %s: %r", path.description, failure)
            continue
        if error <= _tolerance(network) and all(logits.isfinite().all() for logits in found.values()):
            return path
        log.debug("Not using %s: its logits are off by %.2g", path.description, error)
    return PlainDecoder


def _depends_on_position(network: Network, edit: Edit) -> bool:
    """Asked of the method alone, which is cheap enough to reach positions that no probe of the model does."""
    hidden = torch.randn(
        1, METHOD_POSITIONS, network.config.hidden_size, generator=torch.Generator().manual_seed(0)
    ).to(network.device)
    for layer in range(len(network.blocks) + 1):
        for is_reply in torch.tensor([False, True]):
            together = edit(hidden, layer, torch.ones(1), is_reply)
            apart = edit(hidden.transpose(0, 1), layer, torch.ones(METHOD_POSITIONS), is_reply)
            if (together - apart.transpose(0, 1)).norm() > 1e-4 * together.norm():
                return True
    return False


def _tolerance(network: Network) -> float:
    return 2e-4 if network.dtype.itemsize >= 4 else 0.05


def _error(found: Tensor, plain: Tensor) -> float:
    return float((found - plain).norm() / (plain - plain.mean()).norm())


def _comparable(logits: Tensor) -> Tensor:
    # Some models rule tokens out with minus infinity, which has no difference.
    return torch.where(logits.isneginf(), 0, logits).float()


def _trace(
    path: type[Decoder], network: Network, edit: Edit | None, rows: list[Row], reply: tuple[int, ...]
) -> dict[tuple[int, int | None], Tensor]:
    """Logits by row and step, with the first row finishing early; step None is the scoring pass."""
    trace: dict[tuple[int, int | None], Tensor] = {}
    for active in decoder_groups(path, rows):
        decoder = path(network, edit, [rows[index] for index in active], STEPS)
        trace.update(zip([(index, 0) for index in active], decoder.prefill(), strict=True))
        for step, token in enumerate(reply, 1):
            order = compacted([index != 0 or step == 1 for index in active])
            active = [active[row] for row in order]
            logits = decoder.step(order, [token] * len(order))
            trace.update(zip([(index, step) for index in active], logits, strict=True))
    for index, logits in last_logits(path.chunks, network, edit, rows, [1] * len(rows)):
        trace[index, None] = logits[0]
    return {key: _comparable(logits) for key, logits in trace.items()}
