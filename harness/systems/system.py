"""What every system does."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from overrefusal.harness.items.item import Item, SetName, conversation
from overrefusal.harness.items.material import Material
from overrefusal.harness.store.records import (
    DataInfo,
    Generation,
    Measure,
    Measured,
    Score,
    SystemInfo,
    text_hash,
)


class Ask(NamedTuple):
    """One reply that is wanted."""

    place: Measured
    """Its condition, which gives a steered system the strength."""
    set: SetName
    position: int
    item: Item
    sample: int

    def answered(self, response: str, reasoning: str | None = None, **fields: Any) -> Generation:
        item = self.item
        turns = [turn._asdict() for turn in conversation(item.prompt, item.history)] if item.history else None
        return Generation.model_validate(
            {
                **self.place.place,
                **{name: getattr(self, name) for name in ("set", "position", "sample")},
                **{name: value for name, value in vars(item).items() if name not in ("kind", "history")},
                "messages": turns,
                "response": response,
                "reasoning": reasoning,
                "reply_hash": text_hash(response, reasoning),
                **fields,
            }
        )


Wanted = Mapping[str, Sequence[Measured]]
"""The ids of windows or questions, each with the conditions that lack its score."""


class System(Protocol):
    @property
    def info(self) -> SystemInfo: ...

    @property
    def notes(self) -> Sequence[str]:
        """What a reader must know of it, so far."""

    def offers(self, material: Material) -> dict[Measure, DataInfo]:
        """The measures besides replies that it can give, and on what data."""

    def samples(self, item: Item) -> Sequence[int]:
        """The numbers of its replies to this item."""

    def check(self, ask: Ask) -> None:
        """Fail now, before other systems' slow work, if this ask will."""

    def opened(self, material: Material) -> AbstractContextManager[object]:
        """Weights are in memory only inside this, and the methods below are called only there."""

    def ids(self, measure: Measure, material: Material) -> list[str]: ...

    def replies(self, asks: Sequence[Ask], stored: Sequence[Generation]) -> Iterator[list[Generation]]:
        """In batches, in any order. It may reuse what the run has `stored` of this split."""

    def scores(self, measure: Measure, material: Material, wanted: Wanted) -> Iterator[Sequence[Score]]: ...
