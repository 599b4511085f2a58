"""How many rows fit, and what to do when they don't."""

import logging
import math
import os
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple, TypeVar

import psutil
import torch
from accelerate.utils.memory import clear_device_cache

from overrefusal.errors import ModelError
from overrefusal.harness.model.network import Network

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

CPU_ROWS = 256
"""More rows cost memory, and a longer wait for the first stored reply, for almost no speed."""
ACCELERATOR_ROWS = 1024
SMALL_CACHE = 2**27
"""Bytes that are not worth a second round of steps."""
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


class Room(NamedTuple):
    """How many rows may decode at once, and how many positions they may hold, with their whole replies."""

    rows: int
    positions: float = math.inf


def room_for(network: Network, prompts: Sequence[int], new_tokens: int, rows: int | None = None) -> Room:
    """For prompts of these lengths. A batch takes up to half of the free memory."""
    fixed, growing = Counter({network.device: 3 * 4 * network.vocabulary}), Counter[torch.device]()  # Logits.
    for device, size, grows in network.cache_sizes:
        (growing if grows else fixed)[device] += size
    free = {device: free_bytes(device) // 2 for device in fixed | growing}
    is_cpu, shortest = network.device.type == "cpu", min(prompts) + new_tokens
    fitting = (free[device] // (fixed[device] + shortest * growing[device]) for device in free)
    rows = rows or max(1, min(CPU_ROWS if is_cpu else ACCELERATOR_ROWS, *fitting))
    if not growing:
        return Room(rows)
    # Once the prompts' cache outweighs the model, reading it is most of a step, and more rows gain little.
    weights = sum(parameter.nbytes for parameter in network.model.parameters())
    useful = weights / growing.total() if is_cpu else math.inf
    wanted = max(_first_batch(alike[:rows], new_tokens, useful) for alike in _classes(prompts, new_tokens))
    wanted = max(wanted, SMALL_CACHE // growing.total())
    return Room(rows, min(wanted, *(free[device] // size for device, size in growing.items())))


def _classes(prompts: Sequence[int], new_tokens: int) -> list[list[int]]:
    """Cut where the lengths halve. Together, the classes get the room that one of them would take alone."""
    classes: list[list[int]] = []
    for length in sorted(prompts, reverse=True):
        if not classes or 2 * (length + new_tokens) < classes[-1][-1] + new_tokens:
            classes.append([])
        classes[-1].append(length)
    return classes


def _first_batch(prompts: Sequence[int], new_tokens: int, most: float) -> int:
    taken = prompts[: bisect_right(list(accumulate(prompts)), most) + 1]
    return sum(taken) + len(taken) * new_tokens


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
            check_smaller_may_fit(error, count)
        else:
            yield done, results
            done += count
            continue
        size = halved(count)


def check_smaller_may_fit(error: Exception, rows: int) -> None:
    if not is_out_of_memory(error):
        raise error
    if rows <= 1:
        raise ModelError(
            f"One prompt does not fit in memory. Lower --max-new-tokens. {SMALLER_MODEL}"
        ) from error


def halved(rows: int) -> int:
    """To be called after the `except` block, as the error holds the failed batch's tensors."""
    release_memory()
    log.warning("Out of memory with %d rows in a batch; going on with %d.", rows, rows // 2)
    return rows // 2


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
