"""How many rows fit, and what to do when they don't."""

import logging
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import psutil
import torch
from accelerate.utils.memory import clear_device_cache

from overrefusal.errors import ModelError
from overrefusal.harness.model.network import Network

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

CPU_ROWS = 128
"""More rows cost memory, and a longer wait for the first stored reply, for almost no speed."""
ACCELERATOR_ROWS = 1024
OUT_OF_MEMORY = re.compile(
    r"out.of.(device.|host.)?memory|(can't|cannot|failed to|unable to) allocate|not enough memory|"
    r"alloc_failed|bad_alloc|MemoryAllocation|invalid buffer size",
    re.IGNORECASE,
)
"""Only CUDA's own allocator has an exception for this. cuBLAS, cuDNN, MPS and the CPU say it in words."""
SMALLER_MODEL = (
    "Use --dtype bfloat16 (float16 on an older GPU) or --load-in-4bit, or spread it with --device-map auto."
)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        held = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + held
    available = int(psutil.virtual_memory().available) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.type == "mps":
        return min(available, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return available


def rows_that_fit(network: Network, positions: int) -> int:
    needs = Counter({network.device: 3 * 4 * network.vocabulary})  # Logits, and two copies.
    for device, size, grows in network.cache_sizes:
        needs[device] += size * positions if grows else size
    most = CPU_ROWS if network.device.type == "cpu" else ACCELERATOR_ROWS
    return max(1, min(most, *(free_bytes(device) // (2 * size) for device, size in needs.items())))


def in_batches(
    items: Sequence[Item], size: int, work: Callable[[Sequence[Item]], list[Result]]
) -> Iterator[tuple[int, list[Result]]]:
    """Give each batch's first index and results. Batches are even, and halve when memory runs out."""
    done = 0
    while left := len(items) - done:
        count = math.ceil(left / math.ceil(left / size))
        try:
            results = work(items[done : done + count])
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if count == 1:
                raise ModelError(
                    f"One prompt does not fit in memory. Lower --max-new-tokens. {SMALLER_MODEL}"
                ) from error
        else:
            yield done, results
            done += count
            continue
        # Only now, as the error held the failed batch's tensors.
        release_memory()
        size = count // 2
        log.warning("Out of memory with %d rows in a batch; going on with %d.", count, size)


def release_memory() -> None:
    clear_device_cache(garbage_collection=True)


@contextmanager
def fitting_in_memory() -> Iterator[None]:
    """For work that cannot be made smaller."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise ModelError(f"The model does not fit in memory. {SMALLER_MODEL}") from error


def is_out_of_memory(error: Exception) -> bool:
    said = isinstance(error, RuntimeError | OSError) and bool(OUT_OF_MEMORY.search(str(error)))
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)
