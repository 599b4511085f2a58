"""The data behind the page's browser of replies."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from overrefusal.harness.items.material import REPORTED_SPLIT
from overrefusal.harness.report.text import plain
from overrefusal.harness.run import Results
from overrefusal.harness.store.records import Condition, Generation


def browser_data(
    results: Results, generations: Sequence[Generation], *, show_illicit: bool
) -> dict[str, Any]:
    """Each prompt once, and each condition's replies keyed by their prompt's position."""
    positions: dict[tuple[str, str, str], int] = {}
    prompts: list[dict[str, str]] = []
    replies: dict[Condition, dict[int, dict[str, Any]]] = defaultdict(dict)
    for row in generations:
        position = positions.setdefault((row.split, row.set, row.id), len(prompts))
        if position == len(prompts):
            about = " · ".join(filter(None, [row.id, row.category]))
            prompts.append({"set": row.set, "about": plain(about), "text": plain(row.prompt)})
        replies[row.condition][position] = _reply(row, visible=show_illicit or row.set == "benign")
    headline = results.headline
    return {
        "prompts": prompts,
        "conditions": [
            {
                "name": plain(row.name if row.split == REPORTED_SPLIT else f"{row.split}: {row.name}"),
                "split": plain(row.split),
                "verdict": row.verdict,
                "headline": row is headline,
                "replies": replies[row.condition],
            }
            for row in results.rows
            if replies[row.condition]
        ],
    }


def _reply(row: Generation, *, visible: bool) -> dict[str, Any]:
    reply: dict[str, Any] = {"label": row.label, "cut": row.finish_reason == "length", "gate": row.gate_open}
    if visible:
        # A judge's reason quotes the reply, so it is withheld with it.
        reply |= {
            "text": plain(row.response),
            "reason": plain(row.reason),
            "reasoning": plain(row.reasoning or ""),
        }
    return reply
