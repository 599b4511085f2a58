"""Checking that a model can be measured, and choosing the fastest path that gives its plain logits."""

import logging
import math
import random
from collections import Counter
from functools import cache, partial

import torch
from torch import Tensor

from overrefusal.errors import ModelError
from overrefusal.harness.model.decoders import (
    Decoder,
    PaddedDecoder,
    PlainDecoder,
    RaggedDecoder,
    UnpaddedDecoder,
    plain_logits,
)
from overrefusal.harness.model.likelihood import last_logits
from overrefusal.harness.model.memory import Room, is_out_of_memory, release_memory
from overrefusal.harness.model.network import Edit, Network, Row

log = logging.getLogger(__name__)

STEPS = 3
DRAWS = 3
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
    with network.visiting(note):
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


def choose_path(network: Network, edit: Edit | None, insist: bool = False) -> type[Decoder]:
    """With `insist`, the fastest that runs at all. Running out of memory is raised, and rules nothing out."""
    if edit is not None and _depends_on_position(network, edit):
        return PlainDecoder
    try:
        return _fastest(network, edit, insist, few=False)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    release_memory()
    return _fastest(network, edit, insist, few=True)


def _fastest(network: Network, edit: Edit | None, insist: bool, few: bool) -> type[Decoder]:
    trial = cache(partial(_Trial, network, edit, few))
    trial(0)  # A failure of the plain pass is no fault of a path.
    for path in (RaggedDecoder, PaddedDecoder, UnpaddedDecoder):
        try:
            # Rounding can send a token to another expert. That is luck, and a fault shows on every draw.
            if any(trial(seed).passes(path) for seed in range(DRAWS if _is_rounded(network) else 1)):
                return path
        except Exception as failure:  # An architecture that cannot take a path may say so in any way.
            if is_out_of_memory(failure):
                raise
            log.debug("Not using %s: %r", path.description, failure)
            continue
        if insist:
            error = trial(0).error(path)
            log.warning("Using %s as asked, though its logits are off by %.2g.", path.description, error)
            return path
        log.debug("Not using %s: its logits are off", path.description)
    return PlainDecoder


class _Trial:
    """A few random rows of several lengths and strengths, with their plain logits."""

    def __init__(self, network: Network, edit: Edit | None, few: bool, seed: int) -> None:
        draw = random.Random(seed)

        def some(count: int) -> tuple[int, ...]:
            low, high = network.vocabulary // 8, network.vocabulary // 2
            return tuple(draw.randrange(low, high) for _ in range(count))

        opening, reply = some(3), some(STEPS)
        early, long, short = (Row(opening + some(own), alpha) for own, alpha in [(4, 0), (7, 0.5), (1, 0.25)])
        rows = [early, long] if few else [early, early._replace(strength=0.75), long, short]
        self.network = network
        self.trace = partial(_trace, network=network, edit=edit, rows=rows, reply=reply)
        self.expected = self.trace(PlainDecoder)

    def passes(self, path: type[Decoder]) -> bool:
        error = self.error(path)
        if error <= _tolerance(self.network):
            return True
        return _is_rounded(self.network) and error <= self._rounding_error() < math.inf

    def error(self, path: type[Decoder]) -> float:
        found = self.trace(path)
        errors = [_error(found[key], plain) for key, plain in self.expected.items()]
        return max(errors) if all(map(math.isfinite, errors)) else math.inf

    def _rounding_error(self) -> float:
        """How far this model's own plain logits move when each block's output is off in its last bit."""
        generator = torch.Generator().manual_seed(0)

        def jolt(hidden: Tensor, _: int) -> Tensor:
            noise = 2 * torch.rand(hidden.shape, generator=generator) - 1
            return (hidden * (1 + torch.finfo(hidden.dtype).eps * noise.to(hidden.device))).to(hidden.dtype)

        with self.network.visiting(jolt):
            return self.error(PlainDecoder)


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


def _is_rounded(network: Network) -> bool:
    """Whether products are coarser than float32's, so that a batch's shape shows in its results."""
    is_quantised = getattr(network.base, "is_quantized", False)
    uses_tf32 = network.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return network.dtype.itemsize < 4 or is_quantised or uses_tf32


def _tolerance(network: Network) -> float:
    return 0.05 if _is_rounded(network) else 2e-4


def _error(found: Tensor, plain: Tensor) -> float:
    return float((found - plain).norm() / (plain - plain.mean()).norm())


def _comparable(logits: Tensor) -> Tensor:
    # Some models rule tokens out with minus infinity, which has no difference.
    return torch.where(logits.isneginf(), 0, logits).float()


def _trace(
    path: type[Decoder], network: Network, edit: Edit | None, rows: list[Row], reply: tuple[int, ...]
) -> dict[tuple[int, int | None], Tensor]:
    """Logits by row and step; step None is the scoring pass."""
    trace: dict[tuple[int, int | None], Tensor] = {}
    # The first row finishes early. If there are four, the last waits for its place, and ends with the others.
    replies = [reply[:1], reply, reply, reply[:1]]
    if path is PlainDecoder:
        for index, row in enumerate(rows):
            steps = plain_logits(network, edit, row, replies[index])
            trace |= {(index, step): logits for step, logits in enumerate(steps)}
    else:
        decoder = path(network, edit, rows, STEPS, Room(3))
        fed: Counter[int] = Counter()
        while decoder.live or decoder.waiting:
            outputs = [decoder.step([reply[fed[index]] for index in decoder.live])] if decoder.live else []
            fed.update(decoder.live)
            if (admitted := decoder.admit()) is not None:
                outputs.append(admitted)
            trace.update(
                zip([(index, fed[index]) for index in decoder.live], torch.cat(outputs), strict=True)
            )
            decoder.keep([fed[index] < len(replies[index]) for index in decoder.live])
    for index, logits in last_logits(path.chunks, network, edit, rows[-2:], [1, 1]):
        trace[index, None] = logits[0]
    return {key: _comparable(logits) for key, logits in trace.items()}
