"""A group of prompts' activations, summarised in memory that does not grow with their number."""

from collections.abc import Sequence

import torch
from torch import Tensor

SAMPLE = 64
"""Cohen's d needs single prompts. It is exact up to this many in a group, and estimated beyond."""


class Group:
    def __init__(self, members: Sequence[int]) -> None:
        """`members` are the indices of its prompts."""
        self.members = frozenset(members)
        count = min(SAMPLE, len(members))
        self._places = {members[place * len(members) // count]: place for place in range(count)}
        self._total = self.sample = torch.empty(0)

    def add(self, index: int, states: Tensor) -> None:
        """Take one prompt's [boundaries, hidden], if it is a member."""
        if index not in self.members:
            return
        if not len(self._total):
            self._total = torch.zeros_like(states, dtype=torch.float64)
            self.sample = states.new_empty(len(self._places), *states.shape)
        self._total += states
        if index in self._places:
            self.sample[self._places[index]] = states

    @property
    def mean(self) -> Tensor:
        return (self._total / len(self.members)).float()
