"""Ways to cut known token sequences into forward passes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from overrefusal.harness.model.network import Edit, Network, Row, Tokens
from overrefusal.harness.model.twins import numbered

NEW_TOKENS = 1024
"""Enough for matrix kernels to reach their best rate, and few enough for activations to stay small."""
CACHED_TOKENS = 8192
EFFICIENT_TOKENS = 128
WORTH_SHARING = 192
"""Tokens that a longer opening must save, to pay for its own pass and for smaller chunks."""
DEEPEST_SPLIT = 16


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
        self,
        network: Network,
        edit: Edit | None,
        is_reply: bool,
        wanted: Sequence[tuple[int, int]],
        headless: bool = False,
    ) -> Tensor:
        """[wanted, vocabulary]. This adds the chunk's tokens to its cache."""
        twins = numbered(map(tuple, self.tokens.tolist()))
        return network.forward(
            self.tokens,
            edit,
            self.strengths,
            is_reply,
            wanted=wanted,
            headless=headless,
            twins=twins,
            cache=self.cache,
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
    return Openings(network, edit, rows, own, is_reply).chunks(range(len(rows)))


@dataclass
class _Family:
    opening: Tokens
    unserved: int
    states: dict[float, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)
    """By strength, each layer's keys and values."""


class Openings:
    """Computes what rows have in common (a template, few-shot examples) once for each strength."""

    def __init__(
        self, network: Network, edit: Edit | None, rows: Sequence[Row], own: Sequence[int], is_reply: bool
    ) -> None:
        self.network, self.edit, self.rows, self.is_reply = network, edit, rows, is_reply
        self.families: list[_Family] = []
        self.family_of: dict[int, int] = {}
        heads = [row._replace(tokens=row.tokens[:-count]) for row, count in zip(rows, own, strict=True)]
        families, rest = _families(heads, sorted(range(len(rows)), key=heads.__getitem__), 0, DEEPEST_SPLIT)
        for members in sorted(
            filter(None, [*families, rest]), key=lambda each: -max(len(rows[i].tokens) for i in each)
        ):
            start = shared_length([heads[index].tokens for index in members]) if members[1:] else 0
            self.family_of |= dict.fromkeys(members, len(self.families))
            self.families.append(_Family(rows[members[0]].tokens[:start], len(members)))

    def order(self, indices: Iterable[int] | None = None) -> list[int]:
        """By family, so that one opening is held at a time, and then from the longest row."""
        return sorted(
            self.family_of if indices is None else indices,
            key=lambda index: (self.family_of[index], -len(self.rows[index].tokens), self.rows[index]),
        )

    def chunks(self, indices: Iterable[int]) -> Iterator[Chunk]:
        """Each row is to be asked for once."""
        for number, members in groupby(self.order(indices), self.family_of.__getitem__):
            family = self.families[number]
            for alike in _of_like_length(self.rows, list(members), len(family.opening)):
                yield self._chunk(family, alike)

    def _chunk(self, family: _Family, indices: list[int]) -> Chunk:
        start = len(family.opening)
        tails = [self.rows[index].tokens[start:] for index in indices]
        padded = [tail + tail[-1:] * (len(tails[0]) - len(tail)) for tail in tails]
        strengths = [self.rows[index].strength for index in indices]
        self._open(family, sorted(set(strengths) - family.states.keys()))
        layers = zip(*(family.states[strength] for strength in strengths), strict=True)
        # With no config, the cache keeps every position, and sliding windows are left to the model's mask.
        cache = DynamicCache([tuple(map(torch.stack, zip(*layer, strict=True))) for layer in layers])
        family.unserved -= len(indices)
        if not family.unserved:
            family.states.clear()
        return Chunk(indices, self.network.tensor(padded), strengths, start, cache)

    def _open(self, family: _Family, strengths: list[float]) -> None:
        cache = DynamicCache()
        if family.opening and strengths:
            tokens = self.network.tensor([family.opening] * len(strengths))
            Chunk([], tokens, strengths, cache=cache).logits(self.network, self.edit, self.is_reply, [(0, 0)])
        for row, strength in enumerate(strengths):
            family.states[strength] = [(layer.keys[row], layer.values[row]) for layer in cache.layers]


def _families(
    rows: Sequence[Row], members: list[int], opened: int, depth: int
) -> tuple[list[list[int]], list[int]]:
    """Among sorted rows that share `opened` tokens: the groups that gain by sharing more, and the rest."""
    spared = len(members) - len({rows[index].strength for index in members})
    if not spared or not depth:
        return [], members
    first, last = rows[members[0]].tokens, rows[members[-1]].tokens
    shared = shared_length([first, last])
    is_family = (shared - opened) * spared >= WORTH_SHARING
    families: list[list[int]] = []
    rest: list[int] = []
    for _, branch in groupby(members, key=lambda index: rows[index].tokens[shared : shared + 1]):
        found, others = _families(
            rows, list(branch), shared if is_family else opened, depth - 1 if first != last else 0
        )
        families += found
        rest += others
    return ([*families, rest], []) if is_family else (families, rest)


def _of_like_length(rows: Sequence[Row], family: list[int], start: int) -> Iterator[list[int]]:
    chunk: list[int] = []
    width = 0
    for index in family:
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
