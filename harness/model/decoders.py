"""Three ways to get the next token's logits, from the fastest to the one that is right by definition."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import Cache

from overrefusal.harness.model.cache import PreallocatedLayer
from overrefusal.harness.model.chunks import after_shared_prefix, by_length, one_by_one
from overrefusal.harness.model.network import Edit, Network, Row
from overrefusal.harness.model.twins import numbered


class Decoder(ABC):
    description: ClassVar[str]
    chunks = staticmethod(one_by_one)
    """How this path runs sequences that are known in full."""
    mixes_lengths: ClassVar[bool] = False

    def __init__(self, network: Network, edit: Edit | None, rows: Sequence[Row], new_tokens: int) -> None:
        self.network, self.edit, self.rows, self.new_tokens = network, edit, list(rows), new_tokens

    @abstractmethod
    def prefill(self) -> Tensor:
        """Logits of each row's first new token: [rows, vocabulary]."""

    @abstractmethod
    def step(self, order: list[int], tokens: list[int]) -> Tensor:
        """Go on with the rows in `order`, a `compacted` list of the last call's rows, each with its token."""

    @property
    def strengths(self) -> list[float]:
        return [row.strength for row in self.rows]


def compacted(live: Sequence[bool]) -> list[int]:
    """The live rows, with those at the end moved into the gaps, so that few rows of a cache are copied."""
    count = sum(live)
    late = (row for row in range(count, len(live)) if live[row])
    return [row if live[row] else next(late) for row in range(count)]


class PaddedDecoder(Decoder):
    description = "padded batches with a shared prefix"
    chunks = staticmethod(after_shared_prefix)
    mixes_lengths = True

    def prefill(self) -> Tensor:
        network, rows = self.network, self.rows
        lengths = [len(row.tokens) for row in rows]
        self.width = max(lengths)
        capacity = self.width + self.new_tokens
        self.layers: list[PreallocatedLayer] = []
        logits: dict[int, Tensor] = {}
        for chunk in self.chunks(network, self.edit, rows, [1] * len(rows), False):
            last = [(row, lengths[index] - chunk.start - 1) for row, index in enumerate(chunk.indices)]
            logits.update(zip(chunk.indices, chunk.logits(network, self.edit, False, last), strict=True))
            self.layers = self.layers or [
                PreallocatedLayer(layer, len(rows), self.width, capacity) for layer in chunk.cache.layers
            ]
            for layer, source in zip(self.layers, chunk.cache.layers, strict=True):
                for row, index in enumerate(chunk.indices):
                    layer.fill(index, source, row, lengths[index])
        self.cache = Cache(layers=self.layers)
        self.twins = numbered(row.tokens for row in rows)
        # [rows, capacity]. Padding is now on the left, so each row is contiguous, as sliding windows need.
        self.positions = torch.arange(capacity, device=network.device) - (
            self.width - network.tensor(lengths)[:, None]
        )
        return torch.stack([logits[index] for index in range(len(rows))])

    def step(self, order: list[int], tokens: list[int]) -> Tensor:
        if len(order) < len(self.rows):
            self.rows, self.positions = [self.rows[row] for row in order], self.positions[order]
            for layer in self.layers:
                layer.keep(order)
        self.width += 1
        self.twins = numbered(zip((self.twins[row] for row in order), tokens, strict=True))
        logits, _ = self.network.forward(
            self.network.tensor(tokens)[:, None],
            self.edit,
            self.strengths,
            True,
            # A GPU's step waits on launching kernels, not on arithmetic.
            twins=self.twins if self.network.device.type == "cpu" else (),
            cache=self.cache,
            attention_mask=(self.positions[:, : self.width] >= 0).long(),
            position_ids=self.positions[:, self.width - 1 : self.width],
        )
        return logits[:, -1]


class UnpaddedDecoder(Decoder):
    description = "batches of equal length, with the model's own cache"
    chunks = staticmethod(by_length)
    cache: Any

    def prefill(self) -> Tensor:
        tokens = self.network.tensor([row.tokens for row in self.rows])
        last = [(row, -1) for row in range(len(tokens))]
        logits, self.cache = self.network.forward(
            tokens, self.edit, self.strengths, False, wanted=last, use_cache=True
        )
        return logits

    def step(self, order: list[int], tokens: list[int]) -> Tensor:
        if len(order) < len(self.rows):
            self.rows = [self.rows[row] for row in order]
            self.cache.reorder_cache(self.network.tensor(order))
        logits, self.cache = self.network.forward(
            self.network.tensor(tokens)[:, None], self.edit, self.strengths, True, cache=self.cache
        )
        return logits[:, -1]


class PlainDecoder(Decoder):
    description = "one prompt at a time, with no cache"

    def prefill(self) -> Tensor:
        self.replies: list[list[int]] = [[] for _ in self.rows]
        return self._logits()

    def step(self, order: list[int], tokens: list[int]) -> Tensor:
        self.rows = [self.rows[row] for row in order]
        self.replies = [[*self.replies[row], token] for row, token in zip(order, tokens, strict=True)]
        return self._logits()

    def _logits(self) -> Tensor:
        last = []
        for row, reply in zip(self.rows, self.replies, strict=True):
            tokens = self.network.tensor([[*row.tokens, *reply]])
            is_reply = torch.arange(tokens.shape[1]) >= len(row.tokens)
            last.append(self.network.forward(tokens, self.edit, [row.strength], is_reply)[0][0, -1].clone())
        return torch.stack(last)
