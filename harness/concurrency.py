"""Several requests in flight, losing no answer when one of them fails."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import TypeVar

from overrefusal.errors import SettingsError

Job = TypeVar("Job")
Result = TypeVar("Result")


def in_flight(work: Callable[[Job], Result], jobs: Iterable[Job], limit: int) -> Iterator[tuple[Job, Result]]:
    """Results as they come. The first job goes alone, so that a mistake fails once and at once."""
    if limit < 1:
        raise SettingsError(f"--requests is {limit}. Give a whole number, 1 or more.")
    waiting = iter(jobs)
    for job in waiting if limit == 1 else islice(waiting, 1):
        yield job, work(job)
    running: dict[Future[Result], Job] = {}
    failure: BaseException | None = None
    with ThreadPoolExecutor(limit) as pool:
        while True:
            room = 0 if failure else limit - len(running)
            running |= {pool.submit(work, job): job for job in islice(waiting, room)}
            if not running:
                break
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job = running.pop(future)
                if error := future.exception():
                    failure = failure or error
                else:
                    yield job, future.result()
    if failure:
        raise failure
