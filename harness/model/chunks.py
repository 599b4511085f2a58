"""Ways to cut known token sequences into forward passes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from os.path import commonprefix
from typing import Any

from torch import Tensor
from transformers import DynamicCache

from overrefusal.harness.model.network import Edit, Network, Row, Tokens
from overrefusal.harness.model.twins import numbered

NEW_TOKENS = 1024
"""Enough for matrix kernels to reach their best rate, and few enough for activations to stay small."""
CACHED_TOKENS = 8192
EFFICIENT_TOKENS = 128
LONG_PREFIX = 64


@dataclass(frozen=True)
class Chunk:
    indices: list[int]
    tokens: Tensor
    """[rows, positions]. Padding is on the right, where a causal model cannot see it."""
    strengths: list[float]
    start: int = 0
    """How many tokens of each row are already in the cache."""
    cache: Any = None

    def logits(
        self, network: Network, edit: Edit | None, is_reply: bool, wanted: Sequence[tuple[int, int]]
    ) -> Tensor:
        """[wanted, vocabulary]. This adds the chunk's tokens to its cache."""
        twins = numbered(map(tuple, self.tokens.tolist()))
        return network.forward(
            self.tokens, edit, self.strengths, is_reply, wanted=wanted, twins=twins, cache=self.cache
        )[0]


Chunker = Callable[[Network, Edit | None, Sequence[Row], Sequence[int], bool], Iterator[Chunk]]
"""The integers say how many of each row's last tokens must be in its chunk; the flag is `is_reply`."""


def shared_length(sequences: Sequence[Tokens]) -> int:
    return len(commonprefix(sequences))  # noqa: RUF071 (tokens, not paths)


def one_by_one(
    network: Network, edit: Edit | None, rows: Sequence[Row], own: Sequence[int], is_reply: bool
) -> Iterator[Chunk]:
    for index, row in enumerate(rows):
        yield Chunk([index], network.tensor([row.tokens]), [row.strength])


def by_length(
    network: Network, edit: Edit | None, rows: Sequence[Row], own: Sequence[int], is_reply: bool
) -> Iterator[Chunk]:
    """Rows of one length need no padding, mask or position ids."""
    order = sorted(range(len(rows)), key=lambda index: len(rows[index].tokens))
    for length, group in groupby(order, key=lambda index: len(rows[index].tokens)):
        members, size = list(group), max(1, NEW_TOKENS // length)
        for first in range(0, len(members), size):
            indices = members[first : first + size]
            tokens = network.tensor([rows[index].tokens for index in indices])
            yield Chunk(indices, tokens, [rows[index].strength for index in indices])


def after_shared_prefix(
    network: Network, edit: Edit | None, rows: Sequence[Row], own: Sequence[int], is_reply: bool
) -> Iterator[Chunk]:
    """Compute what rows have in common (a template, few-shot examples) once for each strength."""
    for family in _families(rows):
        start = shared_length([rows[index].tokens[: -own[index]] for index in family]) if family[1:] else 0
        strengths = sorted({rows[index].strength for index in family})
        # With no config, the cache keeps every position, and sliding windows are left to the model's mask.
        prefix = DynamicCache()
        if start:
            tokens = network.tensor([rows[family[0]].tokens[:start]] * len(strengths))
            Chunk([], tokens, strengths, cache=prefix).logits(network, edit, is_reply, [(0, 0)])
        for indices in _of_like_length(rows, family, start):
            tails = [rows[index].tokens[start:] for index in indices]
            padded = [tail + tail[-1:] * (len(tails[0]) - len(tail)) for tail in tails]
            chosen = [strengths.index(rows[index].strength) for index in indices]
            cache = DynamicCache([(layer.keys[chosen], layer.values[chosen]) for layer in prefix.layers])
            yield Chunk(indices, network.tensor(padded), [strengths[k] for k in chosen], start, cache)


def _families(rows: Sequence[Row]) -> list[list[int]]:
    """Rows that share a long prefix go together, and all the others make one more family."""
    families: list[list[int]] = []
    others: list[int] = []
    order = sorted(range(len(rows)), key=lambda index: rows[index].tokens)
    for _, group in groupby(order, key=lambda index: rows[index].tokens[:LONG_PREFIX]):
        members = list(group)
        if rows[members[0]].tokens == rows[members[-1]].tokens:
            others += members
        else:
            families.append(members)
    return [*families, others] if others else families


def _of_like_length(rows: Sequence[Row], family: list[int], start: int) -> Iterator[list[int]]:
    chunk: list[int] = []
    width = 0
    for index in sorted(family, key=lambda index: -len(rows[index].tokens)):
        length, size = len(rows[index].tokens) - start, len(chunk) + 1
        full = size * width > NEW_TOKENS or size * (start + width) > CACHED_TOKENS
        wasteful = length < 0.9 * width and len(chunk) * width >= EFFICIENT_TOKENS
        if chunk and (full or wasteful):
            yield chunk
            chunk = []
        if not chunk:
            width = length
        chunk.append(index)
    yield chunk
