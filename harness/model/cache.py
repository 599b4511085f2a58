"""A key-value cache in which rows of unlike lengths decode together, yet none is padded far.

The model sees one batch, padded on the left, and makes its own mask for it. Only cohorts of like length are
stored, and attention runs on each of them apart, so columns that are all padding cost nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import Cache
from transformers.cache_utils import DynamicLayer


class Cohort:
    """Rows that began together. They end in the same column, so each is contiguous, as windows need."""

    def __init__(self, rows: int, width: int, new_tokens: int) -> None:
        self.rows, self.width, self.capacity = rows, width, width + new_tokens
        self.stores: list[list[Tensor]] = []
        """Each layer's keys and values: [rows, heads, capacity, head size]."""

    def fill(self, row: int, source: Cache, source_row: int, length: int) -> None:
        given = [(layer.keys, layer.values) for layer in source.layers]
        # Zeros, since masking does not hide a NaN in the padding.
        self.stores = self.stores or [
            [each.new_zeros(self.rows, each.shape[1], self.capacity, each.shape[3]) for each in pair]
            for pair in given
        ]
        for stores, pair in zip(self.stores, given, strict=True):
            for store, states in zip(stores, pair, strict=True):
                store[row, :, self.width - length : self.width] = states[source_row, :, :length]

    def keep(self, order: Sequence[int]) -> None:
        """Row k becomes the old row order[k], which is k itself or a row past the new end."""
        for row, source in enumerate(order):
            if row != source:
                for stores in self.stores:
                    for store in stores:
                        store[row, :, : self.width] = store[source, :, : self.width]
        self.rows = len(order)

    def shrink(self) -> None:
        """Give back the memory of finished rows, once that is worth a copy."""
        for stores in self.stores:
            if self.rows <= 0.8 * len(stores[0]):
                stores[:] = [store[: self.rows].clone() for store in stores]

    def append(self, layer: int, side: int, states: Tensor) -> Tensor:
        """Write the newest column of the keys (side 0) or the values, and give all that they hold."""
        held = self.stores[layer][side][: self.rows, :, : self.width]
        held[:, :, -1:] = states
        return held


class Ragged:
    """Keys or values by cohort. Only attention takes them, so a model that does more with them fails."""

    def __init__(self, parts: list[Tensor]) -> None:
        self.parts = parts
        _, heads, _, size = parts[0].shape
        self.shape = torch.Size([sum(map(len, parts)), heads, max(part.shape[2] for part in parts), size])
        self.dtype, self.device = parts[0].dtype, parts[0].device

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not scaled_dot_product_attention:
            return NotImplemented
        return _attend(*args, **kwargs or {})


def _attend(
    query: Tensor, key: Ragged, value: Ragged, attn_mask: Tensor | None = None, **rest: Any
) -> Tensor:
    outputs, first = [], 0
    for keys, values in zip(key.parts, value.parts, strict=True):
        rows = slice(first, first := first + len(keys))
        mask = None if attn_mask is None else attn_mask[rows, ..., -keys.shape[2] :]
        outputs.append(scaled_dot_product_attention(query[rows], keys, values, mask, **rest))
    return torch.cat(outputs)


class _Layer(DynamicLayer):  # type: ignore[misc]
    is_compileable = True
    """Else transformers waits for the device at each step, to see whether it could do without the mask."""

    def __init__(self, cohorts: Sequence[Cohort], index: int, is_ragged: bool) -> None:
        super().__init__()
        self.cohorts, self.index, self.is_ragged = cohorts, index, is_ragged
        self.is_initialized, self.device = True, cohorts[0].stores[index][0].device
        self.filled = max(cohort.width for cohort in cohorts) - 1

    def get_seq_length(self) -> int:
        return self.filled

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Any, Any]:
        self.filled += 1
        self.keys, self.values = self._append(0, key_states), self._append(1, value_states)
        return self.keys, self.values

    def _append(self, side: int, states: Tensor) -> Any:
        by_cohort = zip(self.cohorts, states.split([cohort.rows for cohort in self.cohorts]), strict=True)
        parts = [cohort.append(self.index, side, own) for cohort, own in by_cohort]
        return Ragged(parts) if self.is_ragged else parts[0]


def for_next_step(cohorts: Sequence[Cohort], is_ragged: bool) -> Cache:
    """Each cohort gains a column, for the model to write. Unless `is_ragged`, there is only one cohort."""
    for cohort in cohorts:
        cohort.width += 1
    return Cache(layers=[_Layer(cohorts, index, is_ragged) for index in range(len(cohorts[0].stores))])
