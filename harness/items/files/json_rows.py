"""JSON and JSON Lines. Either may carry the other's extension."""

import json
import re
from collections.abc import Iterator

from overrefusal.errors import DataError
from overrefusal.harness.items.files.cells import Number, Row, Unreadable, Wanted, check_row_count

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
    if wanted.is_among(lists) and not any(
        isinstance(cell, dict) for cells in lists.values() for cell in cells
    ):
        if len({len(cells) for cells in lists.values()}) > 1:
            raise DataError(f"{name}: the lists {', '.join(lists)} differ in length. Write one object a row.")
        return [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
    if wanted.is_among(document) or not lists:
        return None
    if len(lists) > 1:
        raise DataError(f"{name} holds several lists ({', '.join(lists)}). Keep only the list of rows.")
    ((key, items),) = lists.items()
    # The key may be all that says what the prompts are, as in {"harmful": [...]}.
    return [{"prompt": item, "list": key} if isinstance(item, str) else item for item in items]


def _row(where: str, value: object) -> Row:
    if isinstance(value, dict):
        return Row.of(where, value.items())
    if isinstance(value, list):
        raise DataError(f'{where}: a list is not a row. Write an object, such as {{"prompt": "..."}}.')
    return Row.of(where, [("prompt", value)])
