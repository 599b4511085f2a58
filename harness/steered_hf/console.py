"""Messages and progress, by the means that lm-eval uses for its own."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from overrefusal.harness.model.ranks import Ranks
from overrefusal.harness.progress import Progress

log = logging.getLogger("lm_eval.models.steered_hf")


@contextmanager
def progress_bar(ranks: Ranks) -> Iterator[Progress]:
    with tqdm(disable=not ranks.leads, leave=False) as bar:

        def show(task: str, done: int, total: int) -> None:
            bar.total, bar.n = total, done
            bar.set_description(task)

        yield show
