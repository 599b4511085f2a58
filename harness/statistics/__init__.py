"""Intervals, paired tests and the rules that turn them into a verdict."""

from overrefusal.harness.statistics.perplexity import LossChange, finite_exp
from overrefusal.harness.statistics.proportions import Change, Rate
from overrefusal.harness.statistics.verdicts import (
    RULES,
    Evidence,
    Finding,
    Margins,
    Verdict,
    decide,
    decide_behaviour,
    fewest_fixes,
)

__all__ = [
    "RULES",
    "Change",
    "Evidence",
    "Finding",
    "LossChange",
    "Margins",
    "Rate",
    "Verdict",
    "decide",
    "decide_behaviour",
    "fewest_fixes",
    "finite_exp",
]
