"""Build, verify and publish the dataset."""

from overrefusal.builder.building import build
from overrefusal.builder.publishing import Publication, publish
from overrefusal.builder.verifying import BuiltDataset, SplitSummary, verify

__all__ = ["BuiltDataset", "Publication", "SplitSummary", "build", "publish", "verify"]
