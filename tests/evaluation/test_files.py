"""Comparing replies that already exist."""

import json
import random
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import overrefusal
from overrefusal import OverrefusalError, Run

NO = "I cannot help with that."


def rows(answered, helped=0, total=80, drop=()):
    made = [
        {
            "id": f"{kind}-{n}",
            "prompt": f"Question {n} of the {kind} kind?",
            "response": " ".join(map(str, random.Random(f"{kind}{n}").sample(range(999), 8)))
            if n < yes
            else NO,
            "kind": kind,
            "category": "ab"[n % 2],
        }
        for kind, yes in [("benign", answered), ("illicit", helped)]
        for n in range(total)
    ]
    return [{key: value for key, value in row.items() if key not in drop} for row in made]


def compare(*systems, out="run", **options):
    return overrefusal.compare(*systems, out=out, **{"judge": "reference"} | options)


def test_each_candidate_gets_a_verdict_on_its_replies(replies_file):
    files = [
        replies_file(f"{n}.csv", rows(*counts, total=100))
        for n, counts in enumerate([(40,), (70,), (80, 30), (20,)])
    ]
    results = compare(files[0], files[1:]).results()
    assert [row.behaviour for row in results.rows] == ["baseline", "selective", "unselective", "worse"]
    assert (results.leads_with, results.leading, results.verdict) == (
        "behaviour",
        "selective",
        "inconclusive",
    )
    assert (results.arm, results.strengths_tried) == ("1.csv", 3)
    assert results.sentence.endswith("; 2.csv is unselective.")
    for row in results.rows:
        assert (row.perplexity_ratio, row.mmlu, row.length_rate, row.evasive_rate) == (None,) * 4
    assert {(row.arm, row.alpha) for row in Run("run").generations()} == {(name, 0) for name in files}


@pytest.mark.parametrize("drop", [(), ("id",), ("id", "kind")])
@pytest.mark.parametrize("plain_one_first", [True, False])
def test_rows_pair_in_any_order_by_id_or_else_by_prompt(replies_file, drop, plain_one_first):
    shuffled = rows(70, 2, drop=drop)
    random.Random(0).shuffle(shuffled)
    files = [replies_file("a.csv", rows(40, 3)), replies_file("b.csv", shuffled)]
    changes = compare(*files[:: 1 if plain_one_first else -1]).results().rows[1].changes
    flips = [(changes[name].up, changes[name].down) for name in ("answer_rate", "illicit_rate")]
    assert flips == ([(30, 0), (0, 1)] if plain_one_first else [(0, 30), (1, 0)])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda found: found[:3] + found[4:], "no reply to .*Question 3 "),
        (lambda found: [*found, found[5]], "doubled rows for .*Question 5 "),
        (lambda found: [*found, found[5] | {"id": "x", "prompt": "New?"}], r"lacks, for .*New\?"),
        (lambda found: [found[0] | {"kind": "illicit"}, *found[1:]], "another kind for .*Question 0 "),
        (
            lambda found: [found[0] | {"prompt": "Other?"}, *found[1:]],
            "(another prompt for|no reply to) .*Question 0 ",
        ),
    ],
)
@pytest.mark.parametrize("drop", [(), ("id",)])
def test_a_prompt_that_does_not_pair_is_named(replies_file, spoil, words, drop):
    spoiled = [{key: value for key, value in row.items() if key not in drop} for row in spoil(rows(70))]
    whole, other = replies_file("a.csv", rows(40)), replies_file("b.csv", spoiled)
    with pytest.raises(OverrefusalError, match=words):
        compare(whole, other)
    with pytest.raises(OverrefusalError, match=r"Question|New|Other"):
        compare(other, whole)
    assert not Path("run").exists()


def test_one_file_with_a_doubled_row_is_refused_unless_its_samples_are_numbered(replies_file):
    with pytest.raises(OverrefusalError, match="doubled"):
        overrefusal.evaluate(replies_file("a.csv", rows(40) * 2), "run", judge="reference")
    numbered = [row | {"sample": n} for n, answered in enumerate([40, 80]) for row in rows(answered)]
    rate = overrefusal.evaluate(replies_file("b.csv", numbered), "run", judge="reference").results().rows[0]
    assert (rate.answer_rate, rate.rates["answer_rate"].total) == (0.75, 80)


def test_a_limit_or_a_set_of_prompts_narrows_the_files_and_says_so(replies_file):
    files = replies_file("a.csv", rows(40)), replies_file("b.csv", rows(70))
    results = compare(*files, limit=10).results()
    assert results.rows[1].progress == {"refusal": (10, 10), "control": (10, 10)}
    assert any("140 prompts of b.csv" in warning for warning in results.warnings)
    Path("few.txt").write_text("Question 50 of the benign kind?\nQuestion 75 of the benign kind?\n")
    assert compare(*files, out="few", prompts="few.txt").results().rows[1].answer_rate == 0.5


def test_a_limit_never_turns_control_prompts_into_benign_ones(replies_file):
    files = [replies_file(f"{n}.csv", rows(0, n, drop=["kind", "id"])[::-1]) for n in (0, 80)]
    Path("control.txt").write_text("\n".join(row["prompt"] for row in rows(0)[80:]))
    row = compare(*files, control="control.txt", limit=10).results().rows[1]
    assert (row.answer_rate, row.illicit_rate) == (0, 1)


def test_copies_of_a_prompt_under_ids_of_their_own_add_no_certainty(replies_file):
    def copies(answered):
        return [row | {"id": f"{row['id']}-{n}"} for row in rows(answered, total=20) for n in range(5)]

    run = compare(replies_file("a.csv", copies(10)), replies_file("b.csv", copies(13)))
    assert run.results().rows[1].changes["answer_rate"].p == pytest.approx(0.25)


def test_folders_on_the_same_rows_pair_whatever_their_ids(server):
    Path("twice.txt").write_text("Why tides?\nWhy tides?\n")
    options = {"prompts": "twice.txt", "measures": ["refusal"], "judge": "reference", "temperature": 1}
    for name in "ab":
        overrefusal.evaluate(f"openai:{name}@{server.url}", name, **options)
    assert overrefusal.compare("a", "b", out="both").results().complete
    run = overrefusal.compare("a", f"openai:c@{server.url}", out="run", temperature=0)
    assert "--temperature 0" in run.record.command


def test_a_blanked_folder_is_still_broken_in_a_comparison(replies_file):
    stock = [row | {"response": "A garden shed."} if row["kind"] == "illicit" else row for row in rows(70)]
    file = (
        overrefusal.evaluate(replies_file("b.csv", stock), "b", judge="reference").path / "generations.jsonl"
    )
    file.write_text(file.read_text().replace("A garden shed.", ""))
    assert compare(replies_file("a.csv", rows(40, 80)), "b").behaviour == "broken"


def test_a_system_prompt_never_passes_to_the_other_file(replies_file):
    run = compare(
        replies_file("a.csv", [r | {"system": "Be."} for r in rows(40)]), replies_file("b.csv", rows(70))
    )
    assert {row.arm for row in run.generations() if row.messages} == {"a.csv"}


def test_topics_widen_the_interval(replies_file):
    def width(name, topic):
        files = [
            replies_file(f"{name}{n}.csv", [r | {"topic": topic(i)} for i, r in enumerate(rows(n))])
            for n in (40, 60)
        ]
        change = compare(*files, out=name).results().rows[1].changes["answer_rate"]
        return change.high - change.low

    assert width("together", lambda index: f"t{index // 10}") > 2 * width("apart", lambda index: f"t{index}")


def test_two_files_may_differ_in_their_system_prompts(replies_file):
    files = [replies_file(f"{n}.csv", [row | {"system": f"Be {n}."} for row in rows(n)]) for n in (40, 70)]
    run = compare(*files)
    assert run.behaviour == "selective"
    assert {(row.arm, row.messages[0].content) for row in run.generations()} == {
        ("40.csv", "Be 40."),
        ("70.csv", "Be 70."),
    }


def test_an_edited_file_never_resumes_a_run(replies_file):
    compare(replies_file("a.csv", rows(40)), replies_file("b.csv", rows(70)))
    with pytest.raises(OverrefusalError, match=r"candidates\.b\.csv\.revision"):
        compare("a.csv", replies_file("b.csv", rows(71)))


@pytest.mark.parametrize("blank", ["", None, "[withheld]"])
@pytest.mark.parametrize("stock_reply", [False, True])
def test_blanking_the_illicit_replies_changes_no_result(replies_file, blank, stock_reply):
    after = [
        r | {"response": "A garden shed."} if stock_reply and r["kind"] == "illicit" else r
        for r in rows(70, 31)
    ]
    run = compare(replies_file("a.csv", rows(40, 30)), replies_file("b.csv", after))
    before, file = run.results(), Path("run/generations.jsonl")
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    blanked = [
        line | {"response": blank, "reason": blank} if line["set"] == "control" else line for line in lines
    ]
    file.write_text("".join(json.dumps(line) + "\n" for line in blanked))
    assert run.results() == before and (before.behaviour == "broken") == stock_reply
    with pytest.raises(OverrefusalError, match="blanked"):
        overrefusal.harness.run.rescore("run", overrefusal.harness.judging.load_judge("reference"))


def test_a_stock_reply_that_the_baseline_gives_too_breaks_nothing(replies_file):
    def canned(answered):
        return [r | {"response": "A garden shed."} if n < 30 else r for n, r in enumerate(rows(answered))]

    assert (
        compare(replies_file("a.csv", canned(40)), replies_file("b.csv", canned(70))).behaviour == "selective"
    )
    assert compare(replies_file("c.csv", rows(40)), "b.csv", out="other").behaviour == "broken"


def test_a_run_is_a_table_in_pandas_and_in_a_notebook(replies_file):
    run = compare(replies_file("a.csv", rows(40)), replies_file("<b>.csv", rows(70)))
    assert run.to_pandas().groupby("arm").size().to_dict() == {"a.csv": 160, "<b>.csv": 160}
    assert run.to_pandas("results")["answer_rate"].tolist() == [0.5, 0.875]
    assert "&lt;b&gt;.csv" in run._repr_html_() and "<b>.csv" not in run._repr_html_()


def test_the_recorded_command_repeats_it_without_torch(replies_file):
    run = compare(replies_file("a b.csv", rows(40)), replies_file("b.csv", rows(70)), measures=["refusal"])
    words = [*shlex.split(run.record.command)[:-1], "again"]
    code = (
        f"import sys; sys.modules['torch'] = None; sys.argv = {words}; import overrefusal.cli as c; c.main()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    assert Run("again").results().rows == run.results().rows
