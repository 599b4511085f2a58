"""The processes that `torchrun` or `accelerate launch` started, if any."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self, TypeVar

from overrefusal.errors import OverrefusalError

if TYPE_CHECKING:  # One process that compares files or servers needs no torch, which takes seconds to import.
    import torch

Item = TypeVar("Item")

PATIENCE = timedelta(weeks=1)
"""One rank may learn a direction or finish a batch long after another. A dead rank is noticed at once."""


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, device: "torch.device | str | None") -> Self:
        if cls.count() == 1:
            return cls()
        from accelerate import PartialState

        from overrefusal.harness.model.loading import choose_device

        # Without `cpu`, accelerate leaves every CPU process believing that it is alone.
        state = PartialState(cpu=choose_device(str(device or "auto")).type == "cpu", timeout=PATIENCE)
        return cls(state.process_index, state.num_processes)

    @staticmethod
    def count() -> int:
        return int(os.environ.get("WORLD_SIZE", 1))

    @staticmethod
    def local_rank() -> int:
        return int(os.environ.get("LOCAL_RANK", 0))

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def wait(self) -> None:
        if self.size > 1:
            import torch

            torch.distributed.barrier()

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """This rank's part. It waits first, so that no rank stores rows while another lists its work."""
        self.wait()
        return items[self.rank :: self.size]

    def divide(self, items: Sequence[Item], work: Callable[[Sequence[Item]], list[Any]]) -> list[Any]:
        """Give every rank the results of all items, while each works on its share."""
        shares = self.exchange(work(self.share(items)))
        return [shares[index % self.size][index // self.size] for index in range(len(items))]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all ranks at the end. A mistake that one of them finds is raised on all."""
        try:
            yield
        except OverrefusalError as error:
            self.exchange(str(error))
            raise
        if message := next(filter(None, self.exchange(None)), None):
            raise OverrefusalError(message)

    def exchange(self, own: Any) -> list[Any]:
        """Every rank's value, by rank. Values travel as JSON."""
        if self.size == 1:
            return [own]
        import torch
        from accelerate import PartialState
        from accelerate.utils import gather, pad_across_processes

        payload = torch.frombuffer(bytearray(json.dumps(own).encode()), dtype=torch.uint8)
        padded = pad_across_processes(payload.to(PartialState().device), pad_index=ord(" "))
        return [json.loads(row.numpy().tobytes()) for row in gather(padded[None]).cpu()]
