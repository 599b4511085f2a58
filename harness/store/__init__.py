"""A run's folder: what it holds, and writing that safely."""
