"""The dataset card, rendered from a manifest and from stored results."""

from overrefusal.dataset_card.rendering import render_card

__all__ = ["render_card"]
