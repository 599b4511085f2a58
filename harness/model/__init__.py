"""Running a causal language model: loading, generation, likelihood and activations."""
