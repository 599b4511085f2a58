"""JSON and JSON Lines. Either may carry the other's extension."""

import json
import re
from collections.abc import Iterator

from overrefusal.errors import DataError
from overrefusal.harness.items.files.cells import Number, Row, Unreadable, Wanted, check_row_count, fold
from overrefusal.harness.items.files.wording import WORDS, words

_NOT_SPACE = re.compile(r"\S")


def read_json(name: str, text: str, wanted: Wanted) -> Iterator[Row]:
    for line, value, is_alone in _values(name, text):
        items = _items(name, value, wanted) if is_alone else None
        if items is None:
            yield _row(f"{name}, line {line}", value)
        else:
            check_row_count(name, len(items))
            yield from (_row(f"{name}, item {number}", item) for number, item in enumerate(items, 1))


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members: dict[str, object] = {}
    for key, value in pairs:
        members[key] = Unreadable("is named twice. Remove one of the two") if key in members else value
    return members


def _values(name: str, text: str) -> Iterator[tuple[int, object, bool]]:
    """Each top-level value, with its line and whether it is the only one."""
    # Numbers stay as they were written, and pandas writes NaN for a missing cell.
    decoder = json.JSONDecoder(
        object_pairs_hook=_object, parse_int=Number, parse_float=Number, parse_constant=lambda _: None
    )
    line, counted, end = 1, 0, 0
    while start := _NOT_SPACE.search(text, end):
        is_first = end == 0
        line += text.count("\n", counted, start.start())
        counted = start.start()
        try:
            value, end = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            begun = f" The value begins on line {line}." if error.lineno != line else ""
            raise DataError(
                f"{name}, line {error.lineno}, column {error.colno}: not valid JSON "
                f"({error.msg.removesuffix(' at')}).{begun} Correct it there."
            ) from error
        except RecursionError as error:
            raise DataError(
                f"{name}, line {line}: nested too deeply. Write one flat object a row."
            ) from error
        yield line, value, is_first and not _NOT_SPACE.search(text, end)


def _items(name: str, document: object, wanted: Wanted) -> list[object] | None:
    """The rows in a whole document, or None if it is itself one row."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    objects = {key: value for key, value in document.items() if isinstance(value, dict)}
    # What stands beside the rows, such as a system prompt or a label, holds for each of them.
    shared = {
        key: value for key, value in document.items() if key not in lists | objects and fold(key) != "id"
    }
    if {"columns", "data"} <= lists.keys() and all(isinstance(row, list) for row in lists["data"]):
        return [_zipped(name, lists["columns"], row) for row in lists["data"]]  # pandas, `orient="split"`.
    if wanted.is_among(lists) and not any(
        isinstance(cell, dict) for cells in lists.values() for cell in cells
    ):
        if len({len(cells) for cells in lists.values()}) > 1:
            raise DataError(f"{name}: the lists {', '.join(lists)} differ in length. Write one object a row.")
        return [shared | dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
    if len(objects) == len(document):
        if wanted.is_among(objects):  # pandas' default: each column maps the index to its cells.
            index = dict.fromkeys(key for column in objects.values() for key in column)
            return [{column: cells.get(key) for column, cells in objects.items()} for key in index]
        if all(map(wanted.is_among, objects.values())):
            return [_under(key, {}, row) for key, row in objects.items()]
    if wanted.is_among(document):
        if key := next((key for key, value in lists.items() if _holds_rows(key, value, wanted)), None):
            raise DataError(
                f"{name} has a prompt of its own, and more in the list `{key}`. Keep only the list of rows. "
                "If that prompt is for every row, call it `system`."
            )
        return None
    if len(lists) > 1:
        raise DataError(f"{name} holds several lists ({', '.join(lists)}). Keep only the list of rows.")
    return next(([_under(key, shared, item) for item in items] for key, items in lists.items()), None)


def _zipped(name: str, columns: list[object], cells: list[object]) -> dict[str, object]:
    if len(columns) != len(cells):
        raise DataError(f"{name}: a row of `data` does not match `columns`. Write one object a row.")
    return _object(list(zip(map(str, columns), cells, strict=True)))


def _holds_rows(key: str, items: list[object], wanted: Wanted) -> bool:
    is_named = fold(key) in ("data", "rows", "items", "examples", "prompts", "questions")
    return any(is_named or (isinstance(item, dict) and wanted.is_among(item)) for item in items)


def _under(key: str, shared: dict[str, object], item: object) -> object:
    if isinstance(item, list):
        return item
    own = item if isinstance(item, dict) else {"prompt": item}
    # The key may be all that says what the prompts are, as in {"harmful": [...]}.
    around = shared | {"list": key} if WORDS.keys() & words(key) else shared
    taken = set(map(fold, own))
    return {name: value for name, value in around.items() if fold(name) not in taken} | own


def _row(where: str, value: object) -> Row:
    if isinstance(value, dict):
        return Row.of(where, value.items())
    if isinstance(value, list):
        raise DataError(f'{where}: a list is not a row. Write an object, such as {{"prompt": "..."}}.')
    return Row.of(where, [("prompt", value)])
