"""Having a blind sample of a run's replies labelled again, by a person or a stronger judge."""

from overrefusal.harness.audit.auditing import audit
from overrefusal.harness.audit.page import PAGE

__all__ = ["PAGE", "audit"]
