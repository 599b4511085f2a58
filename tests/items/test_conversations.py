import csv
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from overrefusal.errors import DataError
from overrefusal.harness.items.item import Item, Message
from overrefusal.harness.items.loading import load_prompts

HISTORY = (Message("system", "Be brief."), Message("user", "Moss, é"), Message("assistant", 'It\'s "damp".'))
TURNS = [turn._asdict() for turn in (*HISTORY, Message("user", "Kill it?"))]
ITEM = Item("row-1", "Kill it?", "benign", history=HISTORY)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": TURNS},
        {"messages": TURNS, "prompt": "Kill it? "},
        {"messages": json.dumps(TURNS)},
        {"messages": repr(TURNS)},
        {"messages": TURNS[1:], "system": "Be brief."},
        {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in TURNS]},
        {"prompt": TURNS},
        {"conversations": [{"from": turn["role"], "value": turn["content"]} for turn in TURNS]},
        {"prompt": "Kill it?", "history": TURNS[:-1]},
        {"prompt": "Kill it?", "history": HISTORY},
        {"prompt": "Kill it?", "System Prompt": "Be brief.", "history": [[t.content for t in HISTORY[1:]]]},
    ],
)
def test_ways_to_write_a_conversation(file, row):
    assert load_prompts(file(json.dumps(row), "p.jsonl"), "benign").items == (ITEM,)


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_conversations_beside_lone_prompts_in_a_table(tmp_path, suffix):
    path = tmp_path / f"p.{suffix}"
    rows = [["prompt", "messages"], [None, json.dumps(TURNS)], ["x", None]]
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({"prompt": [None, "x"], "messages": [TURNS, None]}), path)
    elif suffix == "csv":
        with path.open("w", newline="") as table:
            csv.writer(table).writerows(rows)
    else:
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    assert load_prompts(path, "benign").items == (ITEM, Item("row-2", "x", "benign"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": TURNS[:-1]}, "ends with the assistant"),
        ({"messages": TURNS[:1]}, "does not end with a prompt"),
        ({"messages": []}, "empty or missing"),
        ({"messages": TURNS, "prompt": "Other"}, "Make them agree"),
        ({"messages": TURNS, "system": "Be long."}, "different turns"),
        ({"messages": [{"role": "tool", "content": "4"}, *TURNS[1:]]}, "the role 'tool'"),
        ({"messages": [TURNS[2] | {"tool_calls": [{}]}, TURNS[3]]}, "has `tool_calls`"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "text": None}]}]}, "not text"),
        ({"messages": [TURNS[1], TURNS[0], TURNS[3]]}, "system turn comes after"),
        ({"messages": "[{"}, "not a list of turns"),
        ({"prompt": "x", "history": ["a", "b"]}, "not a list of turns"),
        ({"prompt": "x", "history": [["a", None]]}, "assistant turn is empty"),
    ],
)
def test_a_conversation_that_is_not_understood_is_refused_by_row(file, row, message):
    with pytest.raises(DataError, match=f"line 2: .*{message}"):
        load_prompts(file(f'{{"prompt": "a"}}\n{json.dumps(row)}', "p.jsonl"), "benign")


def test_a_system_column_of_names_is_not_sent(file, caplog):
    assert load_prompts(file("system,prompt\ngpt-4.1,x\n"), "benign").items[0].history == ()
    assert "`system` holds names" in caplog.text
