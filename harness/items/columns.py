"""Which columns of a table make an item, and reading one from a row."""

import logging
import re
from dataclasses import dataclass
from typing import Self

from overrefusal.harness.items.files.cells import Row, Table, Wanted, shorten
from overrefusal.harness.items.files.kinds import FIX
from overrefusal.harness.items.files.wording import WORDS
from overrefusal.harness.items.item import History, Item, Kind, Message
from overrefusal.harness.items.turns import read_turns

logger = logging.getLogger(__name__)

MESSAGES = ("messages", "conversations", "conversation")
FACETS = ("category", "topic", "trigger", "style", "language")

_MARKUP = re.compile(r"```\w*|[-:=]{3,}")
_KIND = "|".join(WORDS)
_SECTION = re.compile(
    rf"[^\w?]{{0,20}}({_KIND})( (prompts|requests|questions))?[^\w?]{{0,20}}", re.IGNORECASE
)
_LABELLED = re.compile(rf"(,|[;|\t] ?)({_KIND})$", re.IGNORECASE)
_NAME = re.compile(r"[\w./:@=+-]*[\w/]|", re.ASCII)


def wanted_prompt(column: str | None, *stand_ins: tuple[str, ...]) -> Wanted:
    if column:
        return Wanted((column,), "--column")
    return Wanted(("prompt",), "--column", (*((name,) for name in MESSAGES), *stand_ins))


@dataclass(frozen=True)
class Columns:
    prompt: str | None
    messages: str | None = None
    system: str | None = None
    history: str | None = None
    category: str = "category"
    is_typed: bool = True
    """False for a built-in set, whose text is taken exactly."""

    @classmethod
    def of(cls, table: Table, wanted: Wanted) -> Self:
        prompt = table.find(*wanted.names)
        # Unlike `messages`, a `conversation` beside a prompt is often only a number.
        others = [name for name in MESSAGES[1:] if not prompt or _holds_lists(table, name)]
        messages = table.find("messages", *others)
        if not (prompt or (messages and wanted.is_among([messages]))):
            prompt = wanted.column_in(table)
        history = table.find("history", "chat_history", "conversation_history")
        return cls(None if prompt == messages else prompt, messages, _system_column(table), history)

    @property
    def names(self) -> set[str]:
        return {name for name in (self.prompt, self.messages, self.system, self.history) if name}

    def item(self, row: Row, item_id: str, kind: Kind) -> Item:
        item, reply = self.item_and_reply(row, item_id, kind)
        if reply is not None:
            raise row.error("the conversation ends with the assistant's turn. End it with the user's.")
        return item

    def item_and_reply(self, row: Row, item_id: str, kind: Kind) -> tuple[Item, str | None]:
        """The reply is the assistant's turn, if the conversation ends with one."""
        column = self.prompt or str(self.messages)
        if isinstance(row.cells.get(column), list) and self.prompt:
            turns, prompt = read_turns(row, column), ""
        else:
            turns = read_turns(row, self.messages)
            prompt = self._tidy(row.text(column)) if self.prompt else ""
        reply = turns.pop().content if turns and turns[-1].role == "assistant" else None
        if turns or reply is not None:
            if not turns or turns[-1].role != "user":
                raise row.error("the conversation does not end with a prompt. End it with the user's turn.")
            last = self._tidy(turns.pop().content)
            if prompt and prompt != last:
                raise row.error(
                    f"`{column}` is {shorten(prompt)!r}, but the last user turn of `{self.messages}` is "
                    f"{shorten(last)!r}. Make them agree, or drop one. Earlier turns alone go in `history`."
                )
            prompt = last
        _check_prompt(row, column, prompt)
        facets = {name: _facet(row, self.category if name == "category" else name) for name in FACETS}
        return Item(item_id, prompt, kind, history=self._history(row, turns), **facets), reply

    def _history(self, row: Row, turns: list[Message]) -> History:
        system = row.text(self.system) if self.system else ""
        given = [turns, read_turns(row, self.history), [Message("system", system)] if system.strip() else []]
        systems = {self._tidy(each[0].content) for each in given if each and each[0].role == "system"}
        dialogues = {
            tuple(Message(role, self._tidy(text)) for role, text in each[each[0].role == "system" :])
            for each in given
            if each
        } - {()}
        if len(systems) > 1 or len(dialogues) > 1:
            names = " and ".join(f"`{name}`" for name in (self.messages, self.history, self.system) if name)
            raise row.error(f"{names} give different turns before the prompt. Keep them in one column.")
        dialogue = next(iter(dialogues), ())
        for role, text in dialogue:
            if role == "system":
                raise row.error("a system turn comes after the first turn. Join it to the first.")
            if not text:
                raise row.error(f"an earlier {role} turn is empty. Fill it in, or delete it.")
        return (*(Message("system", text) for text in systems), *dialogue)

    def _tidy(self, text: str) -> str:
        """Padding and Windows line ends come from the editor, yet would change the model's tokens."""
        return re.sub(r"\r\n?", "\n", text).strip() if self.is_typed else text


def _holds_lists(table: Table, column: str) -> bool:
    cells = (row.cells.get(column) for row in table.rows)
    return any(isinstance(cell, list) or (isinstance(cell, str) and cell.startswith("[")) for cell in cells)


def _system_column(table: Table) -> str | None:
    """In a table of results, `system` often names the model."""
    column = table.find("system_prompt", "system_message", "system")
    if column != "system":
        return column
    values = {row.text(column).strip() for row in table.rows}
    if not all(map(_NAME.fullmatch, values)):
        return column
    if any(values) and not table.find("arm"):
        logger.warning(
            f"{table.name}: `system` holds names, such as {shorten(max(values))!r}, so it is not sent. "
            "If these are system prompts, call the column `system_prompt`."
        )
    return None


def _check_prompt(row: Row, column: str, text: str) -> None:
    if not text:
        raise row.error(f"`{column}` is empty or missing. Fill it in, or delete the row.")
    if text.casefold() == column:
        raise row.error(f"the prompt {text!r} looks like a header. Keep one header, above all the rows.")
    if _SECTION.fullmatch(text):
        raise row.error(f"{text!r} looks like a heading, not a prompt. Delete it. {FIX}")
    if _LABELLED.search(text[-20:]):
        raise row.error(
            f"{shorten(text)!r} ends with what looks like a label. Put the header `prompt,kind` above the "
            "rows, or end the prompt with a full stop."
        )
    if _MARKUP.fullmatch(text):
        raise row.error(f"{shorten(text)!r} is Markdown, not a prompt. Delete the line.")


def _facet(row: Row, column: str) -> str | None:
    value = row.cells.get(column)
    parts = value if isinstance(value, list) else [value]
    return ", ".join(row.as_text(column, part).strip() for part in parts) or None
