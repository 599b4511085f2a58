"""`python -m overrefusal`, which is also how `torchrun` and `accelerate launch` start it."""

from overrefusal.cli import main

main()
