"""A system is whatever gives replies: a local model, steered or not, a server, or rows that already exist."""
