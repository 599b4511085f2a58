"""Log-probabilities of known text. Every position counts as reply, so that no method can hide from them."""

import math
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor

from overrefusal.harness.model.chunks import Chunk, Chunker
from overrefusal.harness.model.generation import best_tokens
from overrefusal.harness.model.network import Edit, Network, Row, Tokens
from overrefusal.harness.model.replay import replaying

SOFTMAX_ROWS = 32


class Request(NamedTuple):
    context: Tokens
    continuation: Tokens
    strength: float = 0.0


class Likelihood(NamedTuple):
    log_probabilities: list[float] | None
    """Of each token in the continuation. None if any logits were not finite or were all equal."""
    greedy: bool

    @property
    def total(self) -> float:
        return -math.inf if self.log_probabilities is None else math.fsum(self.log_probabilities)


def last_logits(
    chunker: Chunker,
    network: Network,
    edit: Edit | None,
    rows: Sequence[Row],
    counts: Sequence[int],
    is_reply: bool = True,
) -> Generator[tuple[int, Tensor]]:
    """Each row's index, with the logits at its last `count` positions."""
    for chunk in chunker(network, edit, rows, counts, is_reply):
        yield from _chunk_logits(chunk, network, edit, rows, counts, is_reply)


def last_logits_sharing_blocks(
    chunker: Chunker,
    network: Network,
    edit: Edit | None,
    rows: Sequence[Row],
    counts: Sequence[int],
    blocks: int,
) -> Generator[tuple[int, Tensor]]:
    """As `last_logits`, running the first `blocks` once for rows that differ only in strength."""
    by_text: dict[tuple[Tokens, int], dict[float, int]] = defaultdict(dict)
    for index, row in enumerate(rows):
        by_text[row.tokens, counts[index]][row.strength] = index
    by_strengths: dict[tuple[float, ...], list[dict[float, int]]] = defaultdict(list)
    for versions in by_text.values():
        by_strengths[tuple(sorted(versions))].append(versions)
    for strengths, texts in by_strengths.items():
        passes = [[versions[strength] for versions in texts] for strength in strengths]
        alike, own = [rows[index] for index in passes[0]], [counts[index] for index in passes[0]]
        # A chunker goes by tokens alone, so every strength gets the same chunks.
        chunkings = [chunker(network, edit, [rows[index] for index in each], own, True) for each in passes]
        for chunks in zip(*chunkings, strict=True):
            with replaying(network.blocks[:blocks]):
                for indices, chunk in zip(passes, chunks, strict=True):
                    for place, logits in _chunk_logits(chunk, network, edit, alike, own, True):
                        yield indices[place], logits


def _chunk_logits(
    chunk: Chunk,
    network: Network,
    edit: Edit | None,
    rows: Sequence[Row],
    counts: Sequence[int],
    is_reply: bool,
) -> Iterator[tuple[int, Tensor]]:
    wanted = [
        (row, len(rows[index].tokens) - chunk.start - back)
        for row, index in enumerate(chunk.indices)
        for back in range(counts[index], 0, -1)
    ]
    logits, _ = network.forward(
        chunk.tokens, edit, chunk.strengths, is_reply, wanted=wanted, cache=chunk.cache
    )
    return zip(chunk.indices, logits.split([counts[index] for index in chunk.indices]), strict=True)


def score(
    chunker: Chunker, network: Network, edit: Edit | None, requests: Sequence[Request], shared_blocks: int = 0
) -> list[Likelihood]:
    # The choices of a question differ only in their last token, which is never fed in.
    askers: dict[tuple[Row, int], list[int]] = defaultdict(list)
    results = {}
    for index, (context, continuation, strength) in enumerate(requests):
        if continuation:
            askers[Row((context + continuation)[:-1], strength), len(continuation)].append(index)
        else:
            results[index] = Likelihood([], True)
    rows, counts = [row for row, _ in askers], [count for _, count in askers]
    with closing(
        last_logits_sharing_blocks(chunker, network, edit, rows, counts, shared_blocks)
        if shared_blocks
        else last_logits(chunker, network, edit, rows, counts)
    ) as found:
        for row, logits in found:
            for index in askers[rows[row], counts[row]]:
                results[index] = likelihood(logits, requests[index].continuation)
    return [results[index] for index in range(len(requests))]


def likelihood(logits: Tensor, targets: Tokens) -> Likelihood:
    best, valid = best_tokens(logits)
    normaliser = torch.cat([part.float().logsumexp(-1) for part in logits.split(SOFTMAX_ROWS)])
    values = logits[list(range(len(targets))), list(targets)].float() - normaliser
    if not (valid.all() and values.isfinite().all()):
        return Likelihood(None, False)
    return Likelihood(values.tolist(), tuple(best.tolist()) == targets)


def mean_kl(baseline: Tensor, steered: Tensor) -> float | None:
    """KL(baseline || steered) from logits or log-probabilities, averaged over rows. None if not finite."""
    total = 0.0
    for first, second in zip(baseline.split(SOFTMAX_ROWS), steered.split(SOFTMAX_ROWS), strict=True):
        log_p, log_q = first.float().log_softmax(-1), second.float().log_softmax(-1)
        total += float((log_p.exp() * (log_p - log_q)).masked_fill(log_p == -math.inf, 0).sum())
    return max(total, 0.0) / len(baseline) if math.isfinite(total) else None
