"""Measuring a model under steering."""
