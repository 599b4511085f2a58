"""A copy of a run that is safe to publish, and the check that it is still what was published."""

from overrefusal.harness.sharing.copying import share
from overrefusal.harness.sharing.verifying import SharedRun, verify_shared

__all__ = ["SharedRun", "share", "verify_shared"]
