"""Many runs' rows, ranked where they stand on one footing."""

from overrefusal.harness.leaderboard.boards import Board
from overrefusal.harness.leaderboard.publishing import PAGE, Leaderboard, leaderboard

__all__ = ["PAGE", "Board", "Leaderboard", "leaderboard"]
