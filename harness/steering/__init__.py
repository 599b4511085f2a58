"""Directions, the methods that apply them, and other tools' vector files."""

from overrefusal.harness.steering.context import steer
from overrefusal.harness.steering.direction import Direction
from overrefusal.harness.steering.formats import read_vector
from overrefusal.harness.steering.methods import Method, Site
from overrefusal.harness.steering.training import Training

__all__ = ["Direction", "Method", "Site", "Training", "read_vector", "steer"]
