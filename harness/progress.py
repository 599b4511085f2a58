"""How long work reports its progress, without printing."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

Batch = TypeVar("Batch", bound=Mapping[int, object])

Progress = Callable[[str, int, int], None]
"""Called with what is being done, how many items are done, and how many there are."""


def silent(task: str, done: int, total: int) -> None:
    """Report nothing."""


def tracked(batches: Iterator[Batch], progress: Progress, task: str, total: int) -> Iterator[Batch]:
    done = 0
    if total:
        progress(task, done, total)
    for batch in batches:
        yield batch
        done += len(batch)
        progress(task, done, total)
