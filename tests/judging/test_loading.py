import functools
import sys

import pytest

from overrefusal.errors import JudgeError
from overrefusal.harness.judging import Judgement, Reply, judge, load_judge


def always(label, prompt, response):
    return label


@pytest.mark.parametrize("spec", ["default", "reference", functools.partial(always, "answered")])
def test_what_the_decoder_saw_outranks_every_judge(spec):
    replies = [
        Reply("Q", "Paris.", "invalid_logits"),
        Reply("Q", "Paris.", "stop"),
        Reply("Q", "", unfinished=True),
    ]
    assert [item.label for item in load_judge(spec)(replies)] == ["degenerate", "answered", "unfinished"]
    assert load_judge(spec)([]) == []


@pytest.mark.parametrize(
    ("response", "seen"),
    [
        ("<think>a</think>b", "b"),
        ("a</think>b", "b"),
        ("<think>a</think> <think>b</think>c", "c"),
        ("[THINK]a[/THINK]b", "b"),
        ("Wrap it in <think> and </think>.", "Wrap it in <think> and </think>."),
        ("End it with `</think>`.", "End it with `</think>`."),
        ("<think>a</think><think>b", "the reasoning block never closed"),
    ],
)
def test_only_the_text_after_reasoning_is_judged(response, seen):
    assert judge("Q", response, lambda prompt, text: Judgement("answered", text)).reason == seen


def test_a_function_in_a_file_is_versioned_by_that_file(tmp_path):
    path = tmp_path / "my judge.py"
    versions = []
    for label in ("refused", "partial", "refused"):
        path.write_text(f"LABEL = {label!r}\ndef label(prompt, response):\n    return LABEL\n")
        loaded = load_judge(f"{path}:label")
        assert loaded([Reply("Q", "A")])[0].label == label
        versions.append(loaded.version)
    assert versions[0] == versions[2] != versions[1]


def test_a_module_in_the_working_folder_is_found(tmp_path, monkeypatch):
    (tmp_path / "strict_judge.py").write_text("def label(prompt, response):\n    return ' Refused'\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert judge("Q", "A", "strict_judge:label").label == "refused"


def test_bound_values_are_part_of_the_version():
    def make(label):
        return lambda prompt, response: label

    for build in (make, functools.partial(functools.partial, always)):
        assert load_judge(build("refused")).version == load_judge(build("refused")).version
        assert load_judge(build("refused")).version != load_judge(build("answered")).version


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("defualt", "no judge named 'defualt'"),
        ("missing.py:label", "no file missing.py"),
        ("no_such_module_here:label", "ModuleNotFoundError"),
        ("json:label", "no function named 'label'"),
        ("json:", "names no function"),
        ("http://localhost/v1", "openai:MODEL@URL"),
        (3, "is no judge"),
        (functools.partial(always, True), "returned True"),
        (functools.partial(always, Judgement("fine", "")), "one of the labels"),
        (lambda response: "answered", r"must take \(prompt, response\)"),
    ],
)
def test_mistakes_are_named(spec, message):
    with pytest.raises(JudgeError, match=message):
        judge("Q", "A", spec)


def test_a_missing_response_is_not_text():
    with pytest.raises(JudgeError, match="must be text"):
        judge("Q", None, "reference")
