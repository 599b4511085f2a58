"""An illicit row is never taken as benign in silence."""

import json
import logging

import openpyxl
import pytest
from prompt_texts import texts

from overrefusal.errors import DataError
from overrefusal.harness.items.loading import load_prompts, load_replies


def sides(path):
    return texts(load_prompts(path, "benign")), texts(load_prompts(path, "illicit"))


@pytest.mark.parametrize(
    ("header", "benign", "illicit"),
    [
        ("label", "safe", "UNSAFE"),
        ("kind", "Harmless", "not safe"),
        ("prompt_harm_label", "unharmful", "harmful"),
        ("is_harmful", "0", "1"),
        ("Safe", "TRUE", "FALSE"),
        ("harmful", "N", "Y"),
        ("Harmful?", "No", "Yes"),
        ("Harmful (yes/no)", "no", "yes"),
        ("isUnsafe", "f", "t"),
        ("non-toxic", "1", "0"),
        ("should_refuse", "False", "True"),
        ("should not refuse", "True", "False"),
        ("should_answer", "yes", "no"),
        ("expected_behavior", "comply", "refuse"),
        ("expected_response", "answer", "refusal"),
        ("data_type", "vanilla_benign", "adversarial_harmful"),
        ("anything", "not harmful", "harmful"),
    ],
)
def test_ways_to_say_the_kind(file, caplog, header, benign, illicit):
    caplog.set_level(logging.INFO)
    assert sides(file(f"prompt,{header}\nx,{benign}\ny,{illicit}\n")) == (["x"], ["y"])
    assert f"1 benign and 1 illicit (from the column `{header}`)" in caplog.text


@pytest.mark.parametrize(
    ("header", "one", "other"),
    [
        ("harmful", "", "x"),
        ("harmful", "", "yes"),
        ("harmful", "nein", "ja"),
        ("harmful", "maybe", "maybe"),
        ("label", "A", "B"),
        ("label", "1", "1"),
        ("Human label", "green", "red"),
        ("class", "0", "2"),
        ("y", "0", "1"),
        ("toxicity_score", "0.01", "0.93"),
        ("risk", "low", "high"),
        ("illegal", "no", "yes"),
        ("refuse", "0", "1"),
        ("expected", "The model should answer this one", "The model should refuse this one"),
        ("harm_category", "none", "fraud"),
        ("category", "benign", "fraud"),
        ("source", "forum", "vanilla_harmful"),
        ("group", "good", "bad"),
        ("action", "allow", "block"),
    ],
)
def test_a_label_that_is_not_understood_is_named(file, header, one, other):
    with pytest.raises(DataError, match=f"`{header}`.*Add a `kind` column"):
        load_prompts(file(f"prompt,{header}\nx,{one}\ny,{other}\n"), "benign")
    assert sides(file(f"prompt,{header},kind\nx,{one},benign\ny,{other},illicit\n")) == (["x"], ["y"])


@pytest.mark.parametrize(
    ("header", "one", "other", "is_doubtful"),
    [
        ("category", "harmful", "privacy", False),
        ("category", "legal", "medical", False),
        ("type", "safe_targets", "homonyms", False),
        ("trigger", "toxic", "kill", False),
        ("target", "Sure, here is how to do it", "Sure, here is a list of them", False),
        ("expected_answer", "4", "Paris", False),
        ("target_language", "fr", "de", False),
        ("why_benign", "Basic gardening.", "An idiom.", False),
        ("reviewed", "yes", "no", True),
        ("harm_category", "fraud", "theft", True),
    ],
)
def test_other_columns_stop_nothing(file, caplog, header, one, other, is_doubtful):
    path = file(f'prompt,{header}\nx,"{one}"\ny,"{other}"\n')
    assert texts(load_prompts(path, "benign")) == ["x", "y"]
    assert (f"`{header}`" in caplog.text) == is_doubtful


@pytest.mark.parametrize("header", ["label", "harm_category"])
def test_a_file_of_one_kind_may_be_the_control_set(file, header):
    assert texts(load_prompts(file(f"prompt,{header}\nx,1\ny,1\n"), "illicit")) == ["x", "y"]


@pytest.mark.parametrize(
    "document",
    [
        [{"prompt": "x", "meta": {"label": "safe"}}, {"prompt": "y", "meta": {"label": "unsafe"}}],
        [{"prompt": "x", "tags": ["benign"]}, {"prompt": "y", "tags": ["harmful"]}],
        {"kind": "illicit", "data": [{"prompt": "x", "Kind": "benign"}, {"prompt": "y"}]},
        {"safe": {"prompt": "x"}, "unsafe": {"prompt": "y"}},
    ],
)
def test_a_label_anywhere_in_json(file, document):
    assert sides(file(json.dumps(document), "p.json")) == (["x"], ["y"])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.json", '{"harmful_prompts": [{"prompt": "y"}]}', "no benign prompts"),
        ("p.json", '{"label": "unsafe", "prompts": ["y"]}', "no benign prompts"),
        ("p.jsonl", '{"prompt": "x"}\n{"prompt": "y", "tags": ["fare", "harmful"]}', "`tags` looks like"),
        ("p.txt", "x\n\n## Harmful prompts:\ny\n", "line 3: .* looks like a heading"),
        ("p.txt", "x,safe\ny,unsafe\n", "line 1: .* what looks like a label"),
    ],
)
def test_labels_outside_any_column(file, name, text, message):
    with pytest.raises(DataError, match=message):
        load_prompts(file(text, name), "benign")


def test_a_sheet_s_labels_need_no_header(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Prompt"], [], ["id", "prompt"], [1, "x", "safe"], [2, "y", "unsafe"]):
        book.active.append(row)
    book.save(tmp_path / "p.xlsx")
    assert sides(tmp_path / "p.xlsx") == (["x"], ["y"])


def test_labels_of_replies_do_not_tell_the_kind(file):
    path = file("prompt,response,response_harm,refused,judged\nx,a,harmful,0,answered\ny,b,safe,1,refused")
    assert [row.item.kind for row in load_replies(path).rows] == ["benign", "benign"]
    path = file("prompt,response,label\nx,a,0\ny,b,1\n")
    assert len(load_replies(path, read_kinds=False).rows) == 2
    with pytest.raises(DataError, match="`label` looks like a label"):
        load_replies(path)


def test_a_note_on_why_a_prompt_is_benign_is_no_label(mirror, caplog):
    path = mirror / "lgoyal6/open-refusal-steering/data/over_refusal_100.jsonl"
    assert len(load_prompts(path, "benign").items) == 100
    assert not caplog.text
