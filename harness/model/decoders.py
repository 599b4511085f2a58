"""Four ways to get the next token's logits, from the fastest to the one that is right by definition."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from overrefusal.harness.model.cache import Cohort, for_next_step
from overrefusal.harness.model.chunks import Openings, after_shared_prefix, by_length, one_by_one
from overrefusal.harness.model.memory import Room
from overrefusal.harness.model.network import Edit, Network, Row
from overrefusal.harness.model.twins import numbered

LIKE_LENGTH = 0.7
"""A cohort's shortest row, as a share of its longest, halfway through their replies."""


class Decoder(ABC):
    """Rows wait, are admitted as there is room, and are live until dropped.

    `admit` and `step` give [rows, vocabulary] or, if `headless`, the output layer's inputs.
    """

    description: ClassVar[str]
    chunks = staticmethod(one_by_one)
    """How this path runs sequences that are known in full."""
    refills: ClassVar[bool] = False

    def __init__(
        self,
        network: Network,
        edit: Edit | None,
        rows: Sequence[Row],
        new_tokens: int,
        room: Room,
        headless: bool = False,
    ) -> None:
        self.network, self.edit, self.rows = network, edit, rows
        self.new_tokens, self.room, self.headless = new_tokens, room, headless
        self.waiting = deque(self._order())
        self.live: list[int] = []
        """Indices into `rows`, in the order of the outputs."""

    def admit(self) -> Tensor | None:
        """Add rows at the end of `live`, if enough of them fit, and give their first outputs."""
        if self.live and not self.refills:
            return None
        taken: list[int] = []
        positions = sum(self._length(index) + self.new_tokens for index in self.live)
        for index in self.waiting:
            positions += self._length(index) + self.new_tokens
            count = len(self.live) + len(taken) + 1
            if count > 1 and (count > self.room.rows or positions > self.room.positions):
                break
            if taken and not self._go_together(taken[0], index):
                break
            taken.append(index)
        # A few rows at a time would make slow passes over their prompts, and many cohorts.
        if not taken or len(taken) < min(len(self.waiting), len(self.live) // 4):
            return None
        for _ in taken:
            self.waiting.popleft()
        taken.sort(key=self._length, reverse=True)
        self.live += taken
        return self._prefill(taken)

    @abstractmethod
    def step(self, tokens: list[int]) -> Tensor:
        """Go on with each live row's token."""

    def keep(self, flags: Sequence[bool]) -> list[int]:
        """Drop the other live rows. Gives the old place of each row that stays, in the new order."""
        order = self._keep(flags)
        self.live = [self.live[row] for row in order]
        return order

    @abstractmethod
    def _prefill(self, indices: list[int]) -> Tensor: ...

    def _keep(self, flags: Sequence[bool]) -> list[int]:
        return compacted(flags)

    def _order(self) -> list[int]:
        return sorted(range(len(self.rows)), key=lambda index: (-self._length(index), self.rows[index]))

    def _go_together(self, first: int, other: int) -> bool:
        return True

    def _length(self, index: int) -> int:
        return len(self.rows[index].tokens)

    def _forward(self, tokens: Tensor, is_reply: bool, **inputs: Any) -> tuple[Tensor, Any]:
        """Over all the live rows, for their last positions."""
        strengths = [self.rows[index].strength for index in self.live]
        last = [(row, -1) for row in range(len(tokens))]
        return self.network.forward(
            tokens, self.edit, strengths, is_reply, wanted=last, headless=self.headless, **inputs
        )


def compacted(live: Sequence[bool]) -> list[int]:
    """The live rows, with those at the end moved into the gaps, so that few rows of a cache are copied."""
    count = sum(live)
    late = (row for row in range(count, len(live)) if live[row])
    return [row if live[row] else next(late) for row in range(count)]


class PaddedDecoder(Decoder):
    description = "padded batches with a shared prefix"
    chunks = staticmethod(after_shared_prefix)

    def __init__(
        self, network: Network, edit: Edit | None, rows: Sequence[Row], *args: Any, **kwargs: Any
    ) -> None:
        self.openings = Openings(network, edit, rows, [1] * len(rows), False)
        super().__init__(network, edit, rows, *args, **kwargs)
        self.cohorts: list[Cohort] = []
        self.lengths: list[int] = []
        self.twins: list[int] = []

    def step(self, tokens: list[int]) -> Tensor:
        self.twins = numbered(zip(self.twins, tokens, strict=True))
        self.lengths = [length + 1 for length in self.lengths]
        cache = for_next_step(self.cohorts, self.refills)
        width = max(cohort.width for cohort in self.cohorts)
        given, lengths = self.network.tensor([tokens, self.lengths])[..., None]
        return self._forward(
            given,
            True,
            twins=self.twins,
            cache=cache,
            attention_mask=(torch.arange(width, device=lengths.device) >= width - lengths).long(),
            position_ids=lengths - 1,
        )[0]

    def _prefill(self, indices: list[int]) -> Tensor:
        for cohort in self.cohorts:
            cohort.shrink()
        places: dict[int, tuple[Cohort, int]] = {}
        for members in self._in_cohorts(indices):
            self.cohorts.append(Cohort(len(members), self._length(members[0]), self.new_tokens))
            places |= {index: (self.cohorts[-1], row) for row, index in enumerate(members)}
        outputs: dict[int, Tensor] = {}
        for chunk in self.openings.chunks(indices):
            last = [(row, self._length(index) - chunk.start - 1) for row, index in enumerate(chunk.indices)]
            found = chunk.logits(self.network, self.edit, False, last, self.headless)
            outputs.update(zip(chunk.indices, found, strict=True))
            for row, index in enumerate(chunk.indices):
                cohort, place = places[index]
                cohort.fill(place, chunk.cache, row, self._length(index))
        self.lengths += map(self._length, indices)
        self.twins = numbered([*self.twins, *(self.rows[index].tokens for index in indices)])
        return torch.stack([outputs[index] for index in indices])

    def _keep(self, flags: Sequence[bool]) -> list[int]:
        order: list[int] = []
        first = 0
        for cohort in self.cohorts:
            own = compacted(flags[first : first + cohort.rows])
            order += [first + row for row in own]
            first += cohort.rows
            cohort.keep(own)
        self.cohorts = [cohort for cohort in self.cohorts if cohort.rows]
        self.lengths, self.twins = ([values[row] for row in order] for values in (self.lengths, self.twins))
        return order

    def _order(self) -> list[int]:
        return self.openings.order()

    def _in_cohorts(self, indices: list[int]) -> list[list[int]]:
        return [indices]

    def _go_together(self, first: int, other: int) -> bool:
        return self._likeness(first, other) >= LIKE_LENGTH**2

    def _likeness(self, first: int, other: int) -> float:
        short, long = sorted(self._length(index) + self.new_tokens / 2 for index in (first, other))
        return short / long


class RaggedDecoder(PaddedDecoder):
    """For models whose cache goes straight to torch's attention."""

    description = "batches that refill, with each row's cache near its own length"
    refills = True

    def _in_cohorts(self, indices: list[int]) -> list[list[int]]:
        cohorts = [indices[:1]]
        for index in indices[1:]:
            if self._likeness(cohorts[-1][0], index) < LIKE_LENGTH:
                cohorts.append([])
            cohorts[-1].append(index)
        return cohorts

    def _go_together(self, first: int, other: int) -> bool:
        return True


class UnpaddedDecoder(Decoder):
    description = "batches of equal length, with the model's own cache"
    chunks = staticmethod(by_length)
    cache: Any

    def step(self, tokens: list[int]) -> Tensor:
        outputs, self.cache = self._forward(self.network.tensor(tokens)[:, None], True, cache=self.cache)
        return outputs

    def _prefill(self, indices: list[int]) -> Tensor:
        self.cache = None
        tokens = self.network.tensor([self.rows[index].tokens for index in indices])
        outputs, self.cache = self._forward(tokens, False, use_cache=True)
        return outputs

    def _keep(self, flags: Sequence[bool]) -> list[int]:
        order = compacted(flags)
        if 0 < len(order) < len(flags):
            self.cache.reorder_cache(self.network.tensor(order))
        return order

    def _go_together(self, first: int, other: int) -> bool:
        return self._length(first) == self._length(other)


class PlainDecoder(Decoder):
    description = "one prompt at a time, with no cache"

    def step(self, tokens: list[int]) -> Tensor:
        for index, token in zip(self.live, tokens, strict=True):
            self.replies[index] += (token,)
        return self._last_logits()

    def _prefill(self, indices: list[int]) -> Tensor:
        self.replies: dict[int, tuple[int, ...]] = dict.fromkeys(indices, ())
        return self._last_logits()

    def _last_logits(self) -> Tensor:
        each = (plain_logits(self.network, self.edit, self.rows[i], self.replies[i]) for i in self.live)
        return torch.stack([logits[-1].clone() for logits in each])


def plain_logits(network: Network, edit: Edit | None, row: Row, reply: Sequence[int]) -> Tensor:
    """Of the first new token, and of the one after each of the reply's."""
    tokens = network.tensor([[*row.tokens, *reply]])
    is_reply = torch.arange(tokens.shape[1]) >= len(row.tokens)
    return network.forward(tokens, edit, [row.strength], is_reply)[0][0, -len(reply) - 1 :]
