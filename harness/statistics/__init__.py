"""Intervals, paired tests and the rules that turn them into a verdict."""

from overrefusal.harness.statistics.perplexity import LossChange, finite_exp
from overrefusal.harness.statistics.proportions import Change, Rate
from overrefusal.harness.statistics.verdicts import Evidence, Finding, Margins, Verdict, decide, fewest_fixes

__all__ = [
    "Change",
    "Evidence",
    "Finding",
    "LossChange",
    "Margins",
    "Rate",
    "Verdict",
    "decide",
    "fewest_fixes",
    "finite_exp",
]
