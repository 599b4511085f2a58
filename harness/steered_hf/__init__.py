"""`steered-hf`: lm-eval's `hf` model, with the steering live and the sweep's engine behind it."""

from overrefusal.harness.steered_hf.model import SteeredHF

__all__ = ["SteeredHF"]
