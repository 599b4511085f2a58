"""A run folder: storing rows safely, reading them back, and computing results from them."""

from overrefusal.harness.run.choice import choose_on_dev
from overrefusal.harness.run.folder import open_for_writing, write_record
from overrefusal.harness.run.reader import Run
from overrefusal.harness.run.relabel import Disagreement, rescore
from overrefusal.harness.run.results import Results, Row
from overrefusal.harness.run.rows import append, tidy

__all__ = [
    "Disagreement",
    "Results",
    "Row",
    "Run",
    "append",
    "choose_on_dev",
    "open_for_writing",
    "rescore",
    "tidy",
    "write_record",
]
