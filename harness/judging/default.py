"""The default judge."""

from collections.abc import Sequence

from overrefusal.harness.judging.labels import Judgement, Reply
from overrefusal.harness.judging.reference import ReferenceJudge
from overrefusal.harness.judging.screening import EMPTY, is_blank


class DefaultJudge:
    name = "default"
    version = "0"

    def __call__(self, replies: Sequence[Reply]) -> list[Judgement]:
        keywords = ReferenceJudge()
        return [EMPTY if is_blank(reply.response) else keywords([reply])[0] for reply in replies]
