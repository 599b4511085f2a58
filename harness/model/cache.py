"""A key-value cache that is allocated once, and never copied as it grows or loses rows."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer


class PreallocatedLayer(DynamicLayer):  # type: ignore[misc]
    def __init__(self, like: DynamicLayer, rows: int, filled: int, capacity: int) -> None:
        super().__init__()
        self.is_initialized = True
        self.device = like.keys.device
        self.rows, self.filled = rows, filled
        # [rows, heads, positions, head size]. Zeros, since masking does not hide a NaN in the padding.
        self.stores = [t.new_zeros(rows, t.shape[1], capacity, t.shape[3]) for t in (like.keys, like.values)]
        self._show()

    def fill(self, row: int, source: DynamicLayer, source_row: int, length: int) -> None:
        """Copy a row's first `length` positions so that they end where decoding begins."""
        for store, states in zip(self.stores, (source.keys, source.values), strict=True):
            store[row, :, self.filled - length : self.filled] = states[source_row, :, :length]

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        end = self.filled + key_states.shape[2]
        for store, states in zip(self.stores, (key_states, value_states), strict=True):
            store[: self.rows, :, self.filled : end] = states
        self.filled = end
        return self._show()

    def keep(self, order: list[int]) -> None:
        """Row k becomes the old row order[k], which is k itself or a row past the new end."""
        for row, source in enumerate(order):
            if row != source:
                for store in self.stores:
                    store[row, :, : self.filled] = store[source, :, : self.filled]
        self.rows = len(order)
        self._show()

    def _show(self) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (store[: self.rows, :, : self.filled] for store in self.stores)
        return self.keys, self.values
