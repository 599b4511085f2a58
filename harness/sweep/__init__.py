"""Running an experiment: its settings, its data, learning the direction, and measuring each arm."""

from overrefusal.harness.settings import Settings
from overrefusal.harness.sweep.sweeping import sweep
from overrefusal.harness.sweep.training import learn

__all__ = ["Settings", "learn", "sweep"]
