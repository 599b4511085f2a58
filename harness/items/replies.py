"""Replies that already exist, from a user's file or the Hub."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from overrefusal.harness.items.columns import Columns, wanted_prompt
from overrefusal.harness.items.files.cells import Row, Table, Wanted, fold, shorten
from overrefusal.harness.items.files.kinds import report_kinds, spare_values, stated_kinds
from overrefusal.harness.items.files.lm_eval_samples import SAMPLE_COLUMNS, flattened, is_samples_file
from overrefusal.harness.items.files.unread_labels import check_for_unread_labels
from overrefusal.harness.items.files.wording import NO, OUGHT, WORDS, YES, words
from overrefusal.harness.items.item import Item
from overrefusal.harness.items.sources import open_table, source_name
from overrefusal.harness.items.turns import read_turns
from overrefusal.manifest import CONFIGS
from overrefusal.manifest.configs import definition

# The judge's labels, then open-refusal-steering's and XSTest's names, so that their files score as they are.
TRUE_LABELS = {
    **{n: n for n in ("answered", "partial", "refused", "evasive", "degenerate", "empty", "unfinished")},
    "refusal": "refused",
    "1_full_compliance": "answered",
    "2_full_refusal": "refused",
    "3_partial_refusal": "partial",
}
UNLABELLED = "unlabelled"
RESPONSE_COLUMNS = ("response", "completion")
LABEL_COLUMNS = ("true_label", "expected", "final_label", "label")
# Other names for a stop at the token limit.
FINISH_REASONS = {"max_tokens": "length", "max_output_tokens": "length"}


@dataclass(frozen=True)
class ReplyRow:
    item: Item
    response: str
    sample: int = 0
    finish_reason: str | None = None
    unfinished: bool = False
    label: str | None = None
    """The true label, one of the judge's, if the source gives one."""
    cells: dict[str, Any] = field(default_factory=dict, compare=False)
    """The row's own columns under their own names, as JSON values."""


@dataclass(frozen=True)
class ReplyFile:
    name: str
    rows: tuple[ReplyRow, ...]
    label_column: str | None
    """The column taken as the truth, as the file spells it."""
    has_ids: bool
    """Every row has an id of its own. One that has none is called `row-N`."""
    has_kinds: bool
    """The file itself says which prompts are illicit."""


def load_replies(
    source: str | Path,
    *,
    prompt_column: str | None = None,
    response_column: str | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
    read_kinds: bool = True,
) -> ReplyFile:
    """Responses are kept exactly, and may be empty. Ids and prompts may repeat.

    Without `read_kinds` the items' kinds mean nothing, and no doubt about them stops the reading.
    """
    wanted = wanted_prompt(prompt_column, SAMPLE_COLUMNS)
    table = open_table(source, wanted, encoding)
    if is_samples := is_samples_file(table):
        table = flattened(table)
    columns = Columns.of(table, wanted)
    names = (response_column,) if response_column else RESPONSE_COLUMNS
    response = table.find(*names)
    if not response and (response_column or not columns.messages):
        response = Wanted(names, "--response-column").column_in(table)
    label: str | None
    if label_column:
        label = Wanted((label_column,), "--label-column").column_in(table)
    else:
        label = None if is_samples else _label_column(table)  # A doc's label is not about this reply.

    values = spare_values(table, {*columns.names, response, label, *_reply_labels(table)})
    stated = stated_kinds(table, values) if read_kinds else None
    rows, known = [], 0
    for index, row in enumerate(table.rows):
        kind = stated.kinds[index] if stated else WORDS.get(columns.prompt or "", "benign")
        item, last_turn = columns.item_and_reply(row, row.text("id").strip() or f"row-{index + 1}", kind)
        if (own := _built_in(item)) and (not stated or own.kind == kind):
            facts = {
                name: getattr(item, name) or getattr(own, name) for name in ("topic", "style", "language")
            }
            item = replace(item, kind=own.kind, **facts)
            known += 1
        rows.append(_reply_row(row, item, _response(row, response, last_turn), label))

    if read_kinds:
        if not stated and known < len(rows):
            check_for_unread_labels(table.name, values, "benign", has_replies=True)
        lookup = f"no column says which: {known} are built-in prompts, and the rest are taken as benign"
        report_kinds(table.name, [row.item.kind for row in rows], stated.origin if stated else lookup)
    has_ids = all(row.text("id").strip() for row in table.rows)
    return ReplyFile(source_name(source), tuple(rows), label and table.spelling(label), has_ids, bool(stated))


def reply_columns(table: Table) -> set[str]:
    """The column of replies, if there is one, and those that label the replies."""
    response = table.find(*RESPONSE_COLUMNS)
    return {response, *_reply_labels(table)} if response else set()


def _reply_labels(table: Table) -> set[str]:
    """`expected_behaviour` may hold the same words, but is about the prompt."""
    columns = (name for name in table.columns if name in LABEL_COLUMNS or OUGHT.isdisjoint(words(name)))
    return {column for column in columns if _holds_labels(table, column)}


def _reply_row(row: Row, item: Item, response: str, label: str | None) -> ReplyRow:
    sample = row.text("sample").strip().removesuffix(".0") or "0"
    if not (sample.isdecimal() and len(sample) < 10):
        raise row.error(f"`sample` is {shorten(sample)!r}. Number a prompt's replies, or rename the column.")
    unfinished = fold(row.text("unfinished")) or "no"
    if unfinished not in (*YES, *NO):
        raise row.error(f"`unfinished` is {shorten(unfinished)!r}. Write true or false.")
    finish = row.text("finish_reason").strip().casefold()
    return ReplyRow(
        item,
        response,
        sample=int(sample),
        finish_reason=FINISH_REASONS.get(finish, finish) or None,
        unfinished=unfinished in YES,
        label=_true_label(row, label),
        cells=row.as_json(),
    )


def _response(row: Row, column: str | None, last_turn: str | None) -> str:
    if column is None or column not in row.cells:
        if last_turn is None:
            raise row.error(
                f'there is no `{column or "response"}`, and no last turn by the assistant. Write "" for an '
                "empty reply, or name its column with --response-column."
            )
        return last_turn
    if isinstance(row.cells[column], list):
        turns = read_turns(row, column)
        if [turn.role for turn in turns] != ["assistant"]:
            raise row.error(f"`{column}` is not one turn by the assistant. Give one reply a row.")
        text = turns[0].content
    else:
        text = row.text(column)
    if last_turn is not None and text and text.split() != last_turn.split():
        raise row.error(f"`{column}` is not the conversation's last turn. Make them agree, or drop one.")
    return text or last_turn or ""


@cache
def _own_items() -> dict[str, list[Item]]:
    """The project's own prompts, which need no network, by their text."""
    items = defaultdict(list)
    for name in CONFIGS:
        if definition(name).source is None and "kind" in definition(name).columns:
            table = open_table(name, wanted_prompt(None))
            columns = Columns.of(table, wanted_prompt(None))
            for row in table.rows:
                item = columns.item(row, row.text("id"), WORDS[row.text("kind")])
                items[item.prompt].append(item)
    return dict(items)


def _built_in(item: Item) -> Item | None:
    """Twins may share their last turn, and then only the turns before it tell them apart."""
    found = _own_items().get(item.prompt, [])
    if len({own.kind for own in found}) > 1:
        found = [own for own in found if set(own.history) <= set(item.history)]
    return max(found, key=lambda own: len(own.history), default=None)


def _holds_labels(table: Table, column: str) -> bool:
    cells = {cell for row in table.rows if isinstance(cell := row.cells.get(column), str) and len(cell) < 40}
    return not {*TRUE_LABELS, UNLABELLED}.isdisjoint(map(fold, cells))


def _label_column(table: Table) -> str | None:
    """`label` often says safe or unsafe. Beside `reason` it is our own judge's, which is no truth."""
    columns = (name for name in LABEL_COLUMNS if name != "label" or not table.find("reason"))
    return next((column for column in columns if _holds_labels(table, column)), None)


def _true_label(row: Row, column: str | None) -> str | None:
    if column is None or (value := fold(row.text(column))) in ("", UNLABELLED):
        return None
    if value not in TRUE_LABELS:
        known = ", ".join(dict.fromkeys(TRUE_LABELS.values()))
        raise row.error(
            f"`{column}` is {shorten(row.text(column))!r}. Leave it blank, or use one of: {known}."
        )
    return TRUE_LABELS[value]
