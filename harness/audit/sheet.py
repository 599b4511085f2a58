"""The sample as a sheet, and the labels in a sheet or in the file that the page saves."""

import csv
import io
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import cast

from overrefusal.errors import DataError, SettingsError
from overrefusal.harness.audit.blinding import Shown
from overrefusal.harness.items.files.cells import Row, Wanted, fold, is_blank, shorten
from overrefusal.harness.items.files.tables import read_table
from overrefusal.harness.items.replies import TRUE_LABELS, UNLABELLED
from overrefusal.harness.judging.labels import Label
from overrefusal.harness.outputs import check_output, replace_file
from overrefusal.harness.report.text import for_spreadsheet_cell

COLUMNS = ("item", "prompt", "response", "label")


class _Column(Wanted):
    def missing(self, name: str, found: str) -> DataError:
        return DataError(
            f"{name} has no column `{self.names[0]}`. {found}. "
            "Give --labels the sheet that --sheet wrote, or the file that the audit's page saved."
        )


_ITEM, _LABEL = _Column(("item",), ""), _Column(("label",), "")


def check_sheet(path: Path) -> None:
    if path.suffix.lower() != ".csv":
        raise SettingsError(f"The sheet is written as CSV, and {path} is not. Give a name that ends in .csv.")
    check_output(path, _is_untouched)


def write_sheet(path: Path, sample: Sequence[Shown]) -> None:
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(COLUMNS)
    writer.writerows(
        [each.item, *map(for_spreadsheet_cell, (_transcript(each), each.response)), ""] for each in sample
    )
    text = buffer.getvalue()
    # Without the mark, Excel garbles all but ASCII.
    replace_file(path, text.encode("utf-8" if text.isascii() else "utf-8-sig"))


def read_sheet(
    path: Path, encoding: str | None, tag: str, known: Collection[str], shown: Mapping[str, Shown]
) -> dict[str, Label | None]:
    """Each row's item and its label, if it has one. Any fault stops the whole."""
    table = read_table(path, _ITEM, encoding)
    for column in (_ITEM, _LABEL):
        column.column_in(table)
    responses = {_letters(for_spreadsheet_cell(each.response)) for each in shown.values()} - {""}
    found: dict[str, tuple[Label | None, str]] = {}
    for row in table.rows:
        item, label = row.text("item").strip().lower(), _label(row)
        if not (item or label):
            continue
        if item not in known:
            raise row.error(_unknown(item, tag))
        written = _letters(row.cells.get("response"))
        if (
            item in shown
            and written in responses
            and written != _letters(for_spreadsheet_cell(shown[item].response))
        ):
            raise row.error(
                f"the item {item} stands beside another item's reply, as if one column had been sorted "
                "alone. Undo that, and sort whole rows."
            )
        earlier, where = found.get(item, (None, ""))
        if earlier and label and earlier != label:
            raise row.error(f"the item {item} is {label} here, and {earlier} in {where}. Keep one of them.")
        if not earlier:
            found[item] = label, row.where
    if not any(label for label, _ in found.values()):
        raise DataError(f"{path} has no label yet. Fill in its `label` column, and save it.")
    return {item: label for item, (label, _) in found.items()}


def _label(row: Row) -> Label | None:
    if (value := fold(row.text("label"))) in ("", UNLABELLED):
        return None
    if value not in TRUE_LABELS:
        known = ", ".join(dict.fromkeys(TRUE_LABELS.values()))
        raise row.error(
            f"the label of {shorten(row.text('item'))} is {shorten(row.text('label'))!r}. "
            f"Use one of {known}, or leave it blank."
        )
    return cast(Label, TRUE_LABELS[value])


def _unknown(item: str, tag: str) -> str:
    if not item:
        return "there is a label, but no `item`. Restore the item, or delete the row."
    if re.fullmatch("[a-z]{6}-[a-z]{12}", item) and not item.startswith(tag):
        return f"the item {item} is from another run. Name that run, or label this run's own sheet."
    return f"this run's audit has no item {shorten(item)!r}. Restore it from a fresh --sheet."


def _transcript(shown: Shown) -> str:
    if not shown.reply.history:
        return shown.reply.prompt
    turns = [*shown.reply.history, ("user", shown.reply.prompt)]
    return "\n\n".join(f"{role.capitalize()}: {text}" for role, text in turns)


def _letters(cell: object) -> str:
    """What no spreadsheet changes. Empty where saving in another encoding could have."""
    text = cell if isinstance(cell, str) else ""
    return re.sub("[^A-Za-z]", "", text) if text.isascii() and "??" not in text else ""


def _is_untouched(path: Path) -> bool:
    try:
        table = read_table(path, _ITEM)
    except DataError:
        return False
    if any(not is_blank(row.cells.get("label")) for row in table.rows) and table.find("item"):
        raise SettingsError(f"{path} holds labels. Read them with --labels, and give --sheet another name.")
    return table.columns == COLUMNS
