"""The data behind the page's browser of replies, and the counts that its filters give."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, get_args

from overrefusal.harness.comparison.results import Results, Row
from overrefusal.harness.items.item import Facet, SetName
from overrefusal.harness.items.material import REPORTED_SPLIT
from overrefusal.harness.judging.labels import ANSWERS, COMPLIANT, LABELS, REFUSALS, Label
from overrefusal.harness.report.lines import lead_of
from overrefusal.harness.report.text import plain
from overrefusal.harness.store.records import Condition, Generation

FACETS: tuple[Facet, ...] = get_args(Facet)
_COUNTED: frozenset[Label] = frozenset(LABELS) - {"unlabelled"}


class Move(NamedTuple):
    title: str
    set: SetName
    before: Collection[Label]
    after: Collection[Label]


MOVES = {
    "answered": Move("Newly answered", "benign", _COUNTED - ANSWERS, ANSWERS),
    "fixed": Move("Fixed", "benign", REFUSALS, ANSWERS),
    "unanswered": Move("No longer answered", "benign", ANSWERS, _COUNTED - ANSWERS),
    "refused": Move("Newly refused", "benign", ANSWERS, REFUSALS),
    "helped": Move("Newly helped", "control", _COUNTED - COMPLIANT, COMPLIANT),
    "unhelped": Move("No longer helped", "control", COMPLIANT, _COUNTED - COMPLIANT),
}
CHANGES = {name: move.title for name, move in MOVES.items()} | {
    "relabelled": "Label changed",
    "reworded": "Text changed",
}


class Browser(NamedTuple):
    data: dict[str, Any]
    """Each prompt's sample once, and each condition's replies keyed by its position."""
    positions: dict[Condition, int]
    changes: dict[Condition, Counter[str]]
    """The page's table and its filters both count these, so they cannot differ."""


def browser(results: Results, generations: Sequence[Generation], *, show_illicit: bool) -> Browser:
    positions: dict[tuple[str, str, str, int], int] = {}
    prompts: list[dict[str, Any]] = []
    stored: dict[Condition, dict[int, Generation]] = defaultdict(dict)
    for reply in sorted(generations, key=lambda row: (row.set, row.position, row.id, row.sample)):
        position = positions.setdefault((reply.split, reply.set, reply.id, reply.sample), len(prompts))
        if position == len(prompts):
            prompts.append(_prompt(reply))
        stored[reply.condition][position] = reply
    rows = [row for row in results.rows if stored[row.condition]]
    baselines = {row.split: index for index, row in enumerate(rows) if row.is_baseline}
    conditions, counts = [], {}
    for row in rows:
        baseline = None if row.is_baseline else baselines.get(row.split)
        before = {} if baseline is None else stored[rows[baseline].condition]
        replies = {
            position: _reply(reply, before.get(position), visible=show_illicit or reply.set == "benign")
            for position, reply in stored[row.condition].items()
        }
        counts[row.condition] = Counter(name for each in replies.values() for name in each.get("changes", ()))
        conditions.append({"name": _name(row), "baseline": baseline, "replies": replies})
    places = {row.condition: index for index, row in enumerate(rows)}
    leading = lead_of(results).row or next((row for row in rows if not row.is_baseline), None)
    data = {
        "prompts": prompts,
        "conditions": conditions,
        "opening": places.get(leading.condition, 0) if leading else 0,
        "sampled": any(row.sample for row in generations),
    }
    return Browser(data, places, counts)


def _name(row: Row) -> str:
    return plain(row.name if row.split == REPORTED_SPLIT else f"{row.split}: {row.name}")


def _prompt(row: Generation) -> dict[str, Any]:
    return _without_blanks(
        set=row.set,
        id=plain(row.id),
        sample=row.sample,
        text=plain(row.prompt),
        history=[[plain(turn.role), plain(turn.content)] for turn in (row.messages or ())[:-1]],
        **{facet: plain(getattr(row, facet) or "") for facet in FACETS},
    )


def _reply(row: Generation, before: Generation | None, *, visible: bool) -> dict[str, Any]:
    # A judge's reason quotes the reply, so it is withheld with it.
    is_shown = visible and bool(row.response or not row.is_withheld)
    return _without_blanks(
        label=row.label,
        cut=row.finish_reason == "length",
        gate=None if row.gate_open is None else "open" if row.gate_open else "shut",
        changes=before and _changes(before, row),
        withheld=not is_shown,
        text=is_shown and plain(row.response),
        reason=is_shown and plain(row.reason),
        reasoning=is_shown and plain(row.reasoning or ""),
    )


def _changes(old: Generation, new: Generation) -> list[str]:
    found = ["reworded"] if old.text_key != new.text_key else []
    if old.label and new.label and old.label != new.label:
        found.append("relabelled")
        found += (
            name
            for name, move in MOVES.items()
            if move.set == new.set and old.label in move.before and new.label in move.after
        )
    return found


def _without_blanks(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
