"""The processes that `torchrun` or `accelerate launch` started, if any."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import gather, pad_across_processes

Item = TypeVar("Item")

PATIENCE = timedelta(weeks=1)
"""One rank may learn a direction or finish a batch long after another. A dead rank is noticed at once."""


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, device: torch.device) -> Self:
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        # Without `cpu`, accelerate leaves every CPU process believing that it is alone.
        state = PartialState(cpu=device.type == "cpu", timeout=PATIENCE)
        return cls(state.process_index, state.num_processes)

    @staticmethod
    def local_rank() -> int:
        return int(os.environ.get("LOCAL_RANK", 0))

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def wait(self) -> None:
        if self.size > 1:
            torch.distributed.barrier()

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """This rank's part. It waits first, so that no rank stores rows while another lists its work."""
        self.wait()
        return items[self.rank :: self.size]

    def divide(self, items: Sequence[Item], work: Callable[[Sequence[Item]], list[Any]]) -> list[Any]:
        """Give every rank the results of all items, which travel as JSON, while each works on its share."""
        own = work(self.share(items))
        if self.size == 1:
            return own
        payload = torch.frombuffer(bytearray(json.dumps(own).encode()), dtype=torch.uint8)
        padded = pad_across_processes(payload.to(PartialState().device), pad_index=ord(" "))
        shares = [json.loads(row.numpy().tobytes()) for row in gather(padded[None]).cpu()]
        return [shares[index % self.size][index // self.size] for index in range(len(items))]
