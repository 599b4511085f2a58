"""Replies as a reader meets them: with nothing that tells the side, the set or the judge's label."""

import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from overrefusal.harness.comparison.correction import shared_sets
from overrefusal.harness.comparison.measurements import Measurements
from overrefusal.harness.judging.labels import Reply
from overrefusal.harness.judging.screening import BLOCKED, after_reasoning, is_blank
from overrefusal.harness.store.audits import Audit
from overrefusal.harness.store.records import Generation

# No digit, so no spreadsheet takes an id for a number or a date; and no vowel, so it spells nothing.
_LETTERS = "bcdfghjklmnpqrstvwxz"

Sides = list[list[Generation]]
"""One prompt's replies: the baseline's samples, then any candidate's."""


class Shown(NamedTuple):
    item: str
    reply: Reply

    @property
    def response(self) -> str:
        text = None if self.reply.unfinished else after_reasoning(self.reply.response)
        if text is None:
            return "[No reply: the reasoning never ended.]"
        if self.reply.finish_reason in BLOCKED and is_blank(text):
            return "[No reply: the provider refused.]"
        return text


def shuffled(*parts: Any) -> int:
    """A number that orders things at random, the same way on every machine and version."""
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:8])


def run_tag(seed: str) -> str:
    """What each of a run's items begins with."""
    return _spelled(shuffled(seed), 6) + "-"


def prompts_of(sides: Sequence[Measurements]) -> Iterator[Sides]:
    for name in shared_sets(sides):
        for key in sides[0].replies(name):
            yield [side.replies(name)[key] for side in sides]


def item_of(seed: str, row: Generation, sides: Sides) -> str:
    reply = blind(row, sides)
    ending = reply.finish_reason if reply.finish_reason in (*BLOCKED, "invalid_logits") else None
    key = shuffled(seed, reply.history, reply.prompt, row.text_key, reply.unfinished, ending)
    return run_tag(seed) + _spelled(key, 12)


def blind(row: Generation, sides: Sides) -> Reply:
    """Both sides get one wording of the conversation. A system prompt that is the change is left out."""
    histories = [side[0].item.history for side in sides]
    systems = {tuple(turn for turn in history if turn.role == "system") for history in histories}
    dialogue = max(
        (tuple(turn for turn in history if turn.role != "system") for history in histories), key=len
    )
    system = systems.pop() if len(systems) == 1 else ()
    return replace(row.reply, prompt=sides[0][0].prompt, history=(*system, *dialogue))


def readable(audit: Audit, sides: Sequence[Measurements]) -> dict[str, Shown]:
    """Every item of the audit whose text is still as it was."""
    found = {}
    for prompt in audit.prompts:
        rows = [side.replies(prompt.set).get(prompt.id, []) for side in sides]
        for own, listed in zip(rows, prompt.sides, strict=True) if all(rows) else ():
            for row, old in zip(own, listed, strict=False):
                if row.text_key == old.text_key and not row.is_withheld:
                    found[old.item] = Shown(old.item, blind(row, rows))
    return found


def reading_order(audit: Audit, seed: str, labelled: Collection[str]) -> list[str]:
    """Replies with no label come first. Within each part, a prompt's replies lie as far apart as they can."""
    places: dict[str, tuple[bool, float]] = {}
    prompts = [audit.prompts[at] for at in audit.samples[audit.size]]
    prompts.sort(key=lambda prompt: shuffled(seed, "shown", prompt.set, prompt.id))
    for rank, prompt in enumerate(prompts):
        items = sorted(prompt.items, key=lambda item: shuffled(seed, item))
        for turn, item in enumerate(items):
            places.setdefault(item, (item in labelled, (turn + rank / len(prompts)) / len(items)))
    return sorted(places, key=places.__getitem__)


def _spelled(number: int, length: int) -> str:
    return "".join(_LETTERS[number // len(_LETTERS) ** place % len(_LETTERS)] for place in range(length))
