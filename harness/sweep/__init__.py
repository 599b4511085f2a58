"""A comparison whose candidates are strengths of one steering."""

from overrefusal.harness.settings import Settings
from overrefusal.harness.steering.learning import learn
from overrefusal.harness.sweep.sweeping import sweep

__all__ = ["Settings", "learn", "sweep"]
