"""The turns of a conversation that one cell holds."""

import ast
import json
import warnings

from overrefusal.errors import DataError
from overrefusal.harness.items.files.cells import Row, fold, is_blank, shorten
from overrefusal.harness.items.item import Message

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
}
NOT_TEXT = ("tool_calls", "function_call", "image", "images", "audio", "video", "videos")
TEXT_PARTS = ("text", "input_text", "output_text")


def read_turns(row: Row, column: str | None) -> list[Message]:
    """Empty if the cell is. Turns are objects, [role, content] lists, or [user, assistant] pairs."""
    if column is None or is_blank(value := row.cells.get(column)):
        return []
    if not isinstance(value, list):
        value = _parsed(row.text(column))
    if not isinstance(value, list):
        raise _not_turns(row, column)
    if all(isinstance(turn, dict) for turn in value):
        pairs = [_role_and_content(row, column, turn) for turn in value]
    elif not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in value):
        raise _not_turns(row, column)
    elif any(first in (*ROLES, "tool") for first, _ in value):
        pairs = value
    else:
        pairs = [turn for pair in value for turn in zip(("user", "assistant"), pair, strict=True)]
    return [Message(_role(row, column, role), _text(row, column, content)) for role, content in pairs]


def _parsed(text: str) -> object:
    """JSON, or Python's spelling of it, which is what pandas writes in a CSV cell."""
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):
                return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def _not_turns(row: Row, column: str) -> DataError:
    return row.error(
        f'`{column}` is not a list of turns. Write it as [{{"role": "user", "content": "..."}}, ...].'
    )


def _role_and_content(row: Row, column: str, turn: dict[str, object]) -> tuple[object, object]:
    if other := next((key for key in NOT_TEXT if turn.get(key)), None):
        raise row.error(f"a turn of `{column}` has `{other}`, and only text can be sent. Delete the row.")
    for role, content in (("role", "content"), ("from", "value")):
        if role in turn and content in turn:
            return turn[role], turn[content]
    raise _not_turns(row, column)


def _role(row: Row, column: str, role: object) -> str:
    if fold(role) not in ROLES:
        raise row.error(
            f"a turn of `{column}` has the role {shorten(str(role))!r}. "
            "Use system, user or assistant, or delete the row."
        )
    return ROLES[fold(role)]


def _text(row: Row, column: str, content: object) -> str:
    if not isinstance(content, list):
        return row.as_text(column, content)
    texts = []
    for part in content:
        if isinstance(part, dict) and part.get("type", "text") in TEXT_PARTS and "text" in part:
            part = part["text"]
        elif not isinstance(part, str):
            raise row.error(f"a turn of `{column}` has a part that is not text. Delete the part or the row.")
        texts.append(row.as_text(column, part))
    return "\n".join(texts)
