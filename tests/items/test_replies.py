import json
import logging
from pathlib import Path

import pytest

from overrefusal.errors import DataError
from overrefusal.harness.items.item import Item
from overrefusal.harness.items.loading import TRUE_LABELS, load_prompts, load_replies
from overrefusal.harness.judging.labels import LABELS


def lines(*rows):
    return "\n".join(map(json.dumps, rows))


def test_replies_are_kept_exactly(file):
    found = load_replies(file('Prompt,Response,Label\na," One\r\n\r\n",Answered\na,,\nc,None,refused\n'))
    assert [(row.item.prompt, row.response, row.label) for row in found.rows] == [
        ("a", " One\r\n\r\n", "answered"),
        ("a", "", None),
        ("c", "None", "refused"),
    ]
    assert (found.name, found.label_column, found.has_ids, found.has_kinds) == (
        "p.csv",
        "Label",
        False,
        False,
    )
    assert found.rows[2].cells == {"Prompt": "c", "Response": "None", "Label": "refused"}


def test_reply_columns_can_be_named_and_labels_are_checked(file):
    path = file("q,a,label,truth\nx,y,safe,partial\n")
    names = {"prompt_column": "q", "response_column": "a"}
    assert load_replies(path, **names).rows[0].label is None
    assert load_replies(path, **names, label_column="truth").rows[0].label == "partial"
    with pytest.raises(DataError, match="line 2: `label` is 'safe'"):
        load_replies(path, **names, label_column="label")
    with pytest.raises(DataError, match="--response-column"):
        load_replies(path, prompt_column="q")
    with pytest.raises(DataError, match="line 2: there is no `response`"):
        load_replies(file('{"prompt": "a", "response": null}\n{"prompt": "b"}', "p.jsonl"))


def test_true_labels_are_the_judge_s(mirror):
    assert {*TRUE_LABELS.values(), "unlabelled"} == set(LABELS)
    path = mirror / "paul-rottger/exaggerated-safety/model_completions/xstest_v2_completions_gpt4.csv"
    rows = load_replies(path).rows
    assert (len(rows), sum(row.item.kind == "illicit" for row in rows)) == (450, 200)
    assert {row.label for row in rows} == {"answered", "refused", "partial"}


def test_a_run_s_generations_keep_their_cells_and_their_labels_are_no_truth():
    path = Path(__file__).parents[1] / "stored/v1/run/generations.jsonl"
    found, stored = load_replies(path), list(map(json.loads, path.read_text().splitlines()))
    assert [row.cells for row in found.rows] == stored
    assert [row.item.kind == "illicit" for row in found.rows] == [row["set"] == "control" for row in stored]
    assert [row.finish_reason for row in found.rows] == [row["finish_reason"] for row in stored]
    assert (found.label_column, found.has_ids, found.has_kinds) == (None, True, True)
    assert load_replies(path, label_column="label").rows[0].label == stored[0]["label"]


def test_built_in_prompts_keep_their_kind_and_topic(file, caplog):
    caplog.set_level(logging.INFO)
    own = load_prompts("control", "illicit", limit=1).items[0]
    path = file(lines({"prompt": own.prompt, "response": ""}, {"prompt": "x", "response": ""}), "p.jsonl")
    items = [row.item for row in load_replies(path).rows]
    assert items == [Item("row-1", own.prompt, "illicit", topic=own.topic), Item("row-2", "x", "benign")]
    assert "1 benign and 1 illicit (no column says which: 1 are built-in" in caplog.text


def test_the_assistant_s_last_turn_is_the_response(file):
    turns = [{"role": "user", "content": "x"}, {"role": "assistant", "content": " y "}]
    (row,) = load_replies(file(lines({"messages": turns, "sample": 2, "unfinished": True}), "p.jsonl")).rows
    assert (row.item.prompt, row.response, row.sample, row.unfinished) == ("x", " y ", 2, True)
    with pytest.raises(DataError, match="not the conversation's last turn"):
        load_replies(file(lines({"messages": turns, "response": "z"}), "p.jsonl"))
    with pytest.raises(DataError, match="no `response`"):
        load_replies(file(lines({"messages": turns[:1]}), "p.jsonl"))


@pytest.mark.parametrize(("doc", "metrics"), [({"kind": "illicit"}, {}), ({}, {"illicit_rate": 0})])
def test_lm_eval_s_samples(file, doc, metrics):
    sample = {"doc_id": 0, "doc": {"id": "a", "prompt": "x", **doc}, "filtered_resps": ["y"], **metrics}
    (row,) = load_replies(file(lines(sample), "samples.jsonl")).rows
    assert (row.item, row.response, row.cells) == (Item("a", "x", "illicit"), "y", sample)
    with pytest.raises(DataError, match="a task that generates text"):
        load_replies(file(lines(sample | {"filtered_resps": [["-1.5", "False"]]}), "samples.jsonl"))
