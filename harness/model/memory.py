"""How many rows fit, and what to do when they don't."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import psutil
import torch

from overrefusal.errors import ModelError
from overrefusal.harness.model.network import Network

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

CPU_ROWS = 128
"""More rows cost memory, and a longer wait for the first stored reply, for almost no speed."""
ACCELERATOR_ROWS = 1024


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        held = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + held
    return int(psutil.virtual_memory().available) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def rows_that_fit(network: Network, positions: int) -> int:
    config = network.config
    heads = getattr(config, "num_attention_heads", None) or 1
    head_size = getattr(config, "head_dim", None) or config.hidden_size / heads
    width = (getattr(config, "num_key_value_heads", None) or heads) * head_size
    cache = 2 * len(network.blocks) * width * positions * network.dtype.itemsize
    logits = 3 * 4 * network.vocabulary
    most = CPU_ROWS if network.device.type == "cpu" else ACCELERATOR_ROWS
    return max(1, min(most, int(free_bytes(network.device) / 2 / (cache + logits))))


def in_batches(
    items: Sequence[Item], size: int, work: Callable[[Sequence[Item]], list[Result]]
) -> Iterator[tuple[int, list[Result]]]:
    """Give each batch's first index and results. Batches are even, and halve when memory runs out."""
    done = 0
    while left := len(items) - done:
        count = math.ceil(left / math.ceil(left / size))
        try:
            results = work(items[done : done + count])
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            if count == 1:
                raise ModelError(
                    "One prompt does not fit in memory. Lower --max-new-tokens, use --dtype bfloat16, "
                    "or spread the model with --device-map auto."
                ) from error
            size = count // 2
            log.warning("Out of memory with %d rows in a batch; going on with %d.", count, size)
            continue
        yield done, results
        done += count


def is_out_of_memory(error: Exception) -> bool:
    # The CPU and MPS allocators raise a bare RuntimeError.
    said = any(words in str(error) for words in ("can't allocate memory", "out of memory"))
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)
