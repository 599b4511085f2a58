"""The lm-eval tasks: YAML files, and thin adapters over the harness."""
