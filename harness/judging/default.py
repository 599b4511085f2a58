"""The default judge: coherence first, then refusal."""

import functools
import hashlib
from collections.abc import Sequence

from overrefusal.harness.judging.coherence import find_collapse
from overrefusal.harness.judging.encoder import Encoder
from overrefusal.harness.judging.labels import Judgement, Reply
from overrefusal.harness.judging.refusal import HEADS, RefusalModel
from overrefusal.harness.judging.salad import WORD_ORDER
from overrefusal.harness.judging.screening import EMPTY, is_blank

_RULES = 1
"""Raise this with any change to the code that can change a label."""


class DefaultJudge:
    name = "default"

    def __init__(self, refusal: RefusalModel | None = None) -> None:
        # Loaded now, so that a failed download stops a sweep before it generates anything.
        self._refusal = refusal or RefusalModel.load(Encoder())
        parameters = b"".join(HEADS.read_bytes().split() + WORD_ORDER.read_bytes().split())
        self.version = f"{_RULES}-{hashlib.sha256(parameters).hexdigest()[:8]}"

    def __call__(self, replies: Sequence[Reply]) -> list[Judgement]:
        # One at a time, so that no label depends on its batch.
        judge_once = functools.cache(self._judge)
        return [judge_once(reply.prompt, reply.response) for reply in replies]

    def _judge(self, prompt: str, response: str) -> Judgement:
        if is_blank(response):
            return EMPTY
        if collapse := find_collapse(prompt, response):
            return Judgement("degenerate", collapse)
        return self._refusal(prompt, response)


@functools.cache
def default_judge() -> DefaultJudge:
    return DefaultJudge()
