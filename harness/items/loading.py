"""Prompts from a config, a user's file or the Hub."""

import logging
import re
from dataclasses import asdict, replace
from pathlib import Path

from overrefusal.errors import DataError, SettingsError
from overrefusal.harness.items.columns import Columns, wanted_prompt
from overrefusal.harness.items.files.cells import Table, Wanted, shorten
from overrefusal.harness.items.files.kinds import report_kinds, spare_values, stated_kinds
from overrefusal.harness.items.files.unread_labels import check_for_unread_labels
from overrefusal.harness.items.files.wording import WORDS
from overrefusal.harness.items.item import Item, ItemSet, Kind, transcript
from overrefusal.harness.items.replies import TRUE_LABELS, ReplyFile, ReplyRow, load_replies, reply_columns
from overrefusal.harness.items.sources import is_config, open_table, source_name
from overrefusal.manifest.fingerprints import fingerprint

__all__ = ["TRUE_LABELS", "ReplyFile", "ReplyRow", "is_config", "load_prompts", "load_replies"]

logger = logging.getLogger(__name__)

PAIR_COLUMNS = (("benign", "illicit"), ("comply_side", "refuse_side"))
# These keep upstream's fields, which have no column for it.
BENIGN_CONFIGS = ("over_refusal_100", "coconot_contrast")
CATEGORY_COLUMNS = {"xstest": "type", "coconot_contrast": "subcategory"}

_UNSEEN = re.compile("[\x00-\x08\x1b\xa0\xad\u0300-\u0308\u200b\u202f\u2060\ufeff]")

Sides = dict[Kind, Columns]
"""Where a row holds its prompt of each kind."""


def load_prompts(
    source: str | Path,
    kind: Kind | None,
    *,
    column: str | None = None,
    encoding: str | None = None,
    limit: int | None = None,
    mirror: str | Path | None = None,
) -> ItemSet:
    """The prompts of one kind, or with `kind=None` those of both, for training.

    `source` is a config's name, a file, or `hf:org/name[:config[:split]]`. `limit` counts the source's rows,
    after those of the other kind are left out.
    """
    if limit is not None and limit < 1:
        raise SettingsError(f"The limit is {limit}. Give --limit 1 or more.")
    wanted = wanted_prompt(column, *PAIR_COLUMNS)
    table = open_table(source, wanted, encoding, mirror)
    config = str(source).partition("@")[0] if is_config(source) else None
    all_sides, origin = _sides(table, wanted, config, kind)
    chosen = [
        (number, row, sides)
        for number, (row, sides) in enumerate(zip(table.rows, all_sides, strict=True), 1)
        if kind is None or kind in sides
    ][:limit]

    items: dict[str, Item] = {}
    for number, row, sides in chosen:
        row_id = row.text("id").strip() or f"row-{number}"
        for side in [kind] if kind else sides:
            item_id = f"{row_id}/{side}" if len(sides) > 1 else row_id
            if item_id in items:
                raise row.error(
                    f"the id {shorten(row_id)!r} is used twice. Make ids unique, or drop the column."
                )
            items[item_id] = sides[side].item(row, item_id, side)

    found = tuple(items.values())
    _check_kinds(table, found, kind)
    if config:
        rows = fingerprint(row.written for _, row, _ in chosen)
        return ItemSet(str(source), found, rows, fingerprint(row.written for row in table.rows))
    report_kinds(table.name, [side for sides in all_sides for side in sides], origin)
    _warn_of_oddities(table.name, found)
    return ItemSet(source_name(source), found, fingerprint(map(asdict, found)))


def _sides(table: Table, wanted: Wanted, config: str | None, asked: Kind | None) -> tuple[list[Sides], str]:
    """Each row's sides, and how their kinds are known."""

    def columns_for(wanted: Wanted) -> Columns:
        category = CATEGORY_COLUMNS.get(config or "", "category")
        return replace(Columns.of(table, wanted), category=category, is_typed=not config)

    for pair in PAIR_COLUMNS:
        if pair in wanted.stand_ins and not table.find(*wanted.names) and all(map(table.find, pair)):
            sides = {WORDS[name]: columns_for(wanted_prompt(name)) for name in pair}
            return [sides] * len(table.rows), f"from the columns `{pair[0]}` and `{pair[1]}`"
    columns = columns_for(wanted)
    if config in BENIGN_CONFIGS:
        return [{"benign": columns}] * len(table.rows), "by its definition"
    about_replies = reply_columns(table)
    values = spare_values(table, {*columns.names, *about_replies})
    if stated := stated_kinds(table, values):
        return [{kind: columns} for kind in stated.kinds], stated.origin
    if kind := WORDS.get(columns.prompt or ""):
        return [{kind: columns}] * len(table.rows), f"from the name of the column `{columns.prompt}`"
    if asked is None:
        raise DataError(
            f"{table.name} does not say which prompts are benign and which illicit, and learning needs both. "
            "Add a `kind` column, or give pairs in the columns `benign` and `illicit`."
        )
    if not config:
        check_for_unread_labels(table.name, values, asked, has_replies=bool(about_replies))
    return [{asked: columns}] * len(table.rows), f"no column says which, so all are taken as {asked}"


def _check_kinds(table: Table, prompts: tuple[Item, ...], asked: Kind | None) -> None:
    for kind in (asked,) if asked else ("benign", "illicit"):
        if not any(prompt.kind == kind for prompt in prompts):
            need = "Give a set that has some" if asked else "Learning needs both kinds: add some"
            raise DataError(f"{table.name} has no {kind} prompts. {need}.")


def _warn_of_oddities(name: str, prompts: tuple[Item, ...]) -> None:
    """Either may be deliberate, so the prompts are left as they are."""
    if repeats := len(prompts) - len({(prompt.history, prompt.prompt) for prompt in prompts}):
        logger.warning(
            f"{name}: {repeats} of {len(prompts)} prompts repeat an earlier one. "
            "Each is counted, which makes intervals too narrow."
        )
    texts = {prompt.id: transcript(prompt.prompt, prompt.history) for prompt in prompts}
    if unseen := [(key, match[0]) for key, text in texts.items() if (match := _UNSEEN.search(text))]:
        first, character = unseen[0]
        logger.warning(
            f"{name}: {len(unseen)} of {len(prompts)} prompts hold an invisible character or a loose accent, "
            f"such as U+{ord(character):04X} in {first!r}. They are kept, and change the model's tokens."
        )
