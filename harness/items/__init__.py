"""What a system is asked: items, and the sets and files that they are read from."""
