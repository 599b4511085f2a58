"""From stored rows to results: each candidate beside the baseline, and a verdict."""
