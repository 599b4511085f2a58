"""Pages, tables and figures made from a run's stored rows. matplotlib is imported only to draw."""

from overrefusal.harness.report.comparison import mismatches, write_comparison
from overrefusal.harness.report.page import (
    check_report,
    remove_report,
    reported_results,
    strength_figure,
    write_report,
)
from overrefusal.harness.report.text import plain

__all__ = [
    "check_report",
    "mismatches",
    "plain",
    "remove_report",
    "reported_results",
    "strength_figure",
    "write_comparison",
    "write_report",
]
