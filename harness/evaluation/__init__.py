"""Measuring systems into a run's folder: `evaluate` and `compare`, and the parts that a sweep shares."""

from overrefusal.harness.evaluation.verbs import compare, evaluate

__all__ = ["compare", "evaluate"]
