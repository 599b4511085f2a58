"""Pages, tables and figures made from a run's stored rows. matplotlib is imported only to draw."""

from overrefusal.harness.report.comparison import mismatches, write_comparison
from overrefusal.harness.report.page import remove_report, strength_figure, write_report
from overrefusal.harness.report.tables import Table, table
from overrefusal.harness.report.text import plain

__all__ = [
    "Table",
    "mismatches",
    "plain",
    "remove_report",
    "strength_figure",
    "table",
    "write_comparison",
    "write_report",
]
