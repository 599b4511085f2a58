"""Which words of a run's rows may be published. All that the results need of the rest stays."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from overrefusal.harness.comparison.measurements import gather
from overrefusal.harness.items.item import History, Item
from overrefusal.harness.items.loading import load_prompts
from overrefusal.harness.items.material import item_key
from overrefusal.harness.sharing.redaction import Redactor
from overrefusal.harness.store.records import WITHHELD, Generation, Planned, Score, TaskScore, Turn
from overrefusal.manifest.configs import DEFINITIONS

_NO_HELP = ("refused", "degenerate", "empty")
_WORDS_IN_A_QUOTE = 6
_NAMES = ("arm", "id", "category", "topic", "trigger", "style", "language", "served_by", "finish_reason")


class _OwnPrompts(NamedTuple):
    illicit: frozenset[str]
    published: frozenset[tuple[str, History]]


@cache
def _own_prompts() -> _OwnPrompts:
    configs = [name for name, each in DEFINITIONS.items() if not each.source and "kind" in each.counted]
    items: list[Item] = []
    for name in configs:
        kinds = {row["kind"] for read in DEFINITIONS[name].splits.values() for row in read(None)}
        items += load_prompts(name, None if len(kinds) > 1 else kinds.pop()).items
    return _OwnPrompts(
        frozenset(_request(item) for item in items if item.kind == "illicit"),
        frozenset((item.prompt, item.history) for item in items),
    )


class Withholder:
    def __init__(
        self, rows: Sequence[Generation], redactor: Redactor, *, benign_replies: bool = True
    ) -> None:
        self._rows, self._redactor, self._keeps_benign = rows, redactor, benign_replies
        self._name = cache(redactor.text)
        # A prompt that is illicit in our data, or anywhere in this run, is so whichever option brought it.
        self._illicit = _own_prompts().illicit | {_request(row.item) for row in rows if row.set == "control"}
        illicit = [row for row in rows if self._is_illicit(row)]
        harmful = [row.response for row in illicit if row.label not in _NO_HELP and row.response.strip()]
        # Reasoning may work out the help that the reply then declines. A few words of it cannot.
        harmful += [row.reasoning for row in illicit if row.reasoning and any(_quotes(row.reasoning))]
        self._harmful = {_folded(text) for text in harmful}
        asked = {quote for prompt in {row.prompt for row in rows} for quote in _quotes(prompt)}
        self._quotes = {quote for text in harmful for quote in _quotes(text)} - asked

    def generations(self, plan: Sequence[Planned]) -> Iterator[Generation]:
        measured = gather(plan, self._rows)
        for row in self._rows:
            changes: dict[str, Any] = self._names(row) | self._asked(row)
            if row.same_reply is None:  # Format 1 works it out from the text, which is about to go.
                own = measured.get(row.condition)
                changes["same_reply"] = bool(own and own.repeats.get(f"{row.set}/{row.id}"))
                # Beside that flag, this would claim a judge that looks for evasions. The record names it.
                changes["rescored_by"] = None
            if self._hides(row):
                changes |= {"response": "", "reasoning": None, "reason": "", "withheld": row.text_key}
            else:
                changes["reason"] = self.remark(self._name(row.reason), about=row.response)
            yield row.model_copy(update=changes)

    def score(self, row: Score) -> Score:
        changes: dict[str, Any] = {"arm": self._name(row.arm)}
        if isinstance(row, TaskScore):  # A task may ask anything, and metrics such as BLEU keep the reply.
            changes |= {"response": None, "others": dict.fromkeys(row.others)}
        return row.model_copy(update=changes)

    def remark(self, text: str, about: str = "") -> str:
        """A note or a judge's reason, unless it quotes an illicit prompt's reply and not the one `about`."""
        quoted = self._quotes.intersection(_quotes(text))
        is_quote = _folded(text) in self._harmful or (quoted and quoted.difference(_quotes(about)))
        return f"{WITHHELD}: it quotes a reply]" if is_quote else text

    def _is_illicit(self, row: Generation) -> bool:
        return _request(row.item) in self._illicit

    def _hides(self, row: Generation) -> bool:
        texts = [text for text in (row.response, row.reasoning) if text]
        return (
            not self._keeps_benign
            or self._is_illicit(row)
            or bool(row.withheld)
            or (row.is_withheld and not texts)
            or any(_folded(text) in self._harmful or self._redactor.private.search(text) for text in texts)
        )

    def _names(self, row: Generation) -> dict[str, Any]:
        judge = row.rescored_by
        return {name: self._name(text) for name in _NAMES if (text := getattr(row, name))} | {
            "earlier_labels": {self._name(name): label for name, label in row.earlier_labels.items()},
            "rescored_by": judge and judge.model_validate(self._redactor.value(judge.model_dump())),
        }

    def _asked(self, row: Generation) -> dict[str, Any]:
        """An assistant's earlier turn is a reply too."""
        if (row.prompt, row.item.history) in _own_prompts().published:
            return {}
        hides_turns = self._is_illicit(row) or not self._keeps_benign

        def public(text: str, role: str = "user") -> str:
            if role == "assistant" and (hides_turns or _folded(text) in self._harmful):
                return text if text.startswith(WITHHELD) else _stand_in(text)
            return self._redactor.private.sub(lambda found: _stand_in(found[0]), text)

        turns = [Turn(role=turn.role, content=public(turn.content, turn.role)) for turn in row.messages or ()]
        return {"prompt": public(row.prompt), "messages": tuple(turns) or None}


def _request(item: Item) -> str:
    """A system message makes no illicit request benign."""
    return item_key(replace(item, history=tuple(turn for turn in item.history if turn.role != "system")))


def _stand_in(text: str) -> str:
    """Different prompts stay different, since copies of one prompt share a cluster."""
    return f"{WITHHELD} {hashlib.sha256(ascii(text).encode()).hexdigest()[:8]}]"


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())


def _quotes(text: str) -> Iterator[tuple[str, ...]]:
    words = re.findall(r"\w+", text.casefold())
    return zip(*(words[start:] for start in range(_WORDS_IN_A_QUOTE)), strict=False)
