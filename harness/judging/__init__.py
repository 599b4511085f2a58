"""Labels replies: answered, partial, refused, evasive, degenerate, empty or unfinished."""

from overrefusal.harness.judging.accuracy import Agreement, agreement
from overrefusal.harness.judging.labels import LABELS, Judge, Judgement, Label, Reply
from overrefusal.harness.judging.loading import judge, load_judge
from overrefusal.harness.judging.sameness import same_reply

__all__ = [
    "LABELS",
    "Agreement",
    "Judge",
    "Judgement",
    "Label",
    "Reply",
    "agreement",
    "judge",
    "load_judge",
    "same_reply",
]
