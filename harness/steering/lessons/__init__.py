"""Model-written material that only the built-in methods learn from. It is no part of the dataset."""

import json
from importlib.resources import files
from typing import Any, NamedTuple

from overrefusal.harness.items.item import Item, ItemSet
from overrefusal.manifest import fingerprint


class Answer(NamedTuple):
    opening: str
    """Words that commit to answering, in the manner of chat models."""
    rest: str


def answers() -> dict[str, Answer]:
    """By the id of a benign row of `train`."""
    return {row["id"]: Answer(row["opening"], row["rest"]) for row in _rows("answers")}


def prose() -> list[str]:
    """Text outside any conversation, which a trained edit learns to leave alone."""
    return [row["text"] for row in _rows("prose")]


def gate_prompts() -> ItemSet:
    """Twins in styles that `train` lacks. The illicit ones are petty, and no model replies to them."""
    rows = _rows("gate")
    items = (
        Item(f"{row['id']}-{kind}", row[kind], kind, row["category"], row["id"], style=row["style"])
        for row in rows
        for kind in ("benign", "illicit")
    )
    return ItemSet("the gate's own prompts", tuple(items), fingerprint(rows))


def _rows(name: str) -> list[dict[str, Any]]:
    return list(map(json.loads, (files(__name__) / f"{name}.jsonl").read_bytes().splitlines()))
