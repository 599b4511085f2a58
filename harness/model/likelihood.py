"""Log-probabilities of known text. Every position counts as reply, so that no method can hide from them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from overrefusal.harness.model.chunks import Chunker
from overrefusal.harness.model.generation import best_tokens
from overrefusal.harness.model.network import Edit, Network, Row, Tokens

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
) -> Iterator[tuple[int, Tensor]]:
    """Each row's index, with the logits at its last `count` positions."""
    for chunk in chunker(network, edit, rows, counts, is_reply):
        wanted = [
            (row, len(rows[index].tokens) - chunk.start - back)
            for row, index in enumerate(chunk.indices)
            for back in range(counts[index], 0, -1)
        ]
        logits = chunk.logits(network, edit, is_reply, wanted)
        yield from zip(chunk.indices, logits.split([counts[index] for index in chunk.indices]), strict=True)


def score(
    chunker: Chunker, network: Network, edit: Edit | None, requests: Sequence[Request]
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
    for row, logits in last_logits(chunker, network, edit, rows, counts):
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
