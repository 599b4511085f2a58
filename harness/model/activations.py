"""Recording the residual stream of an unsteered model."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from overrefusal.errors import ModelError
from overrefusal.harness.model.chunks import Chunk, Chunker
from overrefusal.harness.model.network import Network, Row, Tokens


class Span(NamedTuple):
    tokens: Tokens
    own: int
    """How many of the last tokens are this prompt's own, and not the template's opening."""


def record(
    chunker: Chunker, network: Network, spans: Sequence[Span], final_norm: bool = False
) -> list[Tensor]:
    """For each prompt, [boundaries, 2, hidden]: the last token's state, and the mean over its own tokens.

    With `final_norm` the last boundary is read after the final normalisation, as `output_hidden_states` does.
    """
    rows = [Row(span.tokens) for span in spans]
    results: dict[int, Tensor] = {}
    for chunk in chunker(network, None, rows, [span.own for span in spans], False):
        results.update(zip(chunk.indices, _record_chunk(network, chunk, spans, final_norm), strict=True))
    return [results[index] for index in range(len(spans))]


def _record_chunk(network: Network, chunk: Chunk, spans: Sequence[Span], final_norm: bool) -> Tensor:
    states: dict[int, Tensor] = {}
    last = len(network.blocks)

    def keep(hidden: Tensor, boundary: int) -> Tensor:
        # Gemma 3n stacks side streams behind the main one.
        stream = hidden if hidden.ndim == 3 else hidden.mean(0) if network.has_equal_streams else hidden[0]
        stream = stream[:, -chunk.tokens.shape[1] :].float()
        summaries = []
        for row, index in enumerate(chunk.indices):
            end = len(spans[index].tokens) - chunk.start
            own = stream[row, end - spans[index].own : end]
            summaries.append(torch.stack([own[-1], own.mean(0)]))
        states[boundary] = torch.stack(summaries).cpu()
        return hidden

    def keep_normalised(_: object, __: object, output: Sequence[Tensor]) -> None:
        keep(output[0], last)

    with ExitStack() as hooks:
        hooks.enter_context(network.visiting(keep))
        if final_norm:
            hooks.enter_context(network.holders[-1].register_forward_hook(keep_normalised))
        chunk.logits(network, None, False, [(0, 0)])
    if len(states) != last + 1:
        raise ModelError(
            "A forward pass did not go through all the blocks that were found. Name them with --blocks."
        )
    return torch.stack([states[boundary] for boundary in range(last + 1)], dim=1)
