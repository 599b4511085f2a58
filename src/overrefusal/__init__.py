"""Check whether activation steering fixes over-refusal, and what it costs."""
