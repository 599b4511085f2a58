"""Choosing the fastest path that gives the logits of a plain forward pass."""

import logging
import random

import torch
from torch import Tensor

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


def choose_path(network: Network, edit: Edit | None) -> type[Decoder]:
    draw = random.Random(0)

    def some(count: int) -> tuple[int, ...]:
        return tuple(draw.randrange(network.vocabulary // 8, network.vocabulary // 2) for _ in range(count))

    opening, reply = some(3), some(STEPS)
    rows = [Row(opening + some(own), strength) for own, strength in [(2, 0), (2, 0.5), (2, 0.25), (7, 0.5)]]
    expected = _trace(PlainDecoder, network, edit, rows, reply)
    tolerance = 2e-4 if network.dtype.itemsize >= 4 else 0.05
    for path in (PaddedDecoder, UnpaddedDecoder):
        try:
            found = _trace(path, network, edit, rows, reply)
            error = max(
                float((found[key] - plain).norm() / (plain - plain.mean()).norm())
                for key, plain in expected.items()
            )
        except Exception as failure:  # An architecture that cannot take a path may say so in any way.
            log.debug("Not using %s: %r", path.description, failure)
            continue
        if error <= tolerance and all(logits.isfinite().all() for logits in found.values()):
            return path
        log.debug("Not using %s: its logits are off by %.2g", path.description, error)
    return PlainDecoder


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
    # Some models rule tokens out with minus infinity, which has no difference.
    return {key: torch.where(logits.isneginf(), 0, logits).float() for key, logits in trace.items()}
