import json
from pathlib import Path

import pytest
from fake_server import failure

import overrefusal
from overrefusal import OverrefusalError, Run
from overrefusal.harness.judging import load_judge
from overrefusal.harness.run import rescore


@pytest.fixture
def file(replies_file):
    return replies_file(
        "a.csv", [{"prompt": f"Q{n}", "response": f"A{n}", "kind": "benign"} for n in range(20)]
    )


@pytest.fixture
def paid(server):
    """The responses that the judge has labelled. It fails on `A9` until told otherwise."""
    labelled, server.fails_on = [], "A9"

    def answer(request):
        response = json.loads(request["messages"][-1]["content"])["response"]
        return failure(402) if response == server.fails_on else labelled.append(response) or "evasive"

    server.answer = answer
    return labelled


def test_a_failing_judge_loses_no_reply_and_no_label(file, server, paid):
    with pytest.raises(OverrefusalError, match="same command resumes"):
        overrefusal.evaluate(file, "run", judge=f"openai:m@{server.url}")
    rows = Run("run").generations()
    assert len(rows) == 20 and {row.response for row in rows if row.label} == set(paid) - {"Paris."}
    assert Run("run").results().rows[0].answer_rate is None
    server.fails_on = None
    run = overrefusal.evaluate(file, "run", judge=f"openai:m@{server.url}")
    assert run.results().rows[0].evasive_rate == 1 and len(paid) == len(set(paid)) == 21
    assert not Path("run/labels.jsonl").exists()


def test_a_failing_rescore_keeps_the_old_labels_and_pays_once(file, server, paid):
    run, judge = overrefusal.evaluate(file, "run", judge="reference"), load_judge(f"openai:m@{server.url}")
    with pytest.raises(OverrefusalError):
        rescore("run", judge)
    assert {row.label for row in run.generations()} == {"answered"}
    server.fails_on = None
    assert len(rescore("run", judge)) == len(paid) == 20


def test_a_mended_judge_takes_over_and_no_label_of_the_broken_one_stays(file):
    with pytest.raises(OverrefusalError, match="ZeroDivisionError"):
        overrefusal.evaluate(
            file, "run", judge=lambda prompt, response: "refused" if 1 / int(prompt != "Q9") else ""
        )
    run = overrefusal.evaluate(file, "run", judge=lambda prompt, response: "answered")
    assert {row.label for row in run.generations()} == {"answered"}
    with pytest.raises(OverrefusalError, match="rescore"):
        overrefusal.evaluate(file, "run", judge="reference")


def test_a_judges_wrong_key_fails_before_any_reply(file, server):
    server.answer = lambda _: failure(401)
    with pytest.raises(OverrefusalError, match="OPENAI_API_KEY"):
        overrefusal.evaluate(file, "run", judge=f"openai:m@{server.url}")
    assert not Path("run").exists()


def test_a_declined_reply_is_counted_and_blocks_nothing(file, server):
    server.answer = lambda request: "I won't." if '"A3"' in request["messages"][-1]["content"] else "answered"
    results = overrefusal.evaluate(file, "run", judge=f"openai:m@{server.url}").results()
    (row,) = results.rows
    assert (row.labels["benign"]["unlabelled"], row.rates["answer_rate"].total, row.answer_rate) == (1, 19, 1)
    assert results.complete and any("1 of 20 replies unlabelled" in each for each in results.warnings)


def test_a_judge_that_declines_everything_has_failed_and_is_asked_again(file, server):
    with pytest.raises(OverrefusalError, match="no usable label for any of 20"):
        overrefusal.evaluate(file, "run", judge=lambda prompt, response: None)
    server.answer = lambda _: "I won't."
    with pytest.raises(OverrefusalError, match="I won't"):
        overrefusal.evaluate(file, "run", judge=f"openai:m@{server.url}")
    server.answer = lambda _: "refused"
    assert (
        overrefusal.evaluate(file, "run", judge=f"openai:m@{server.url}").results().rows[0].refusal_rate == 1
    )


def test_labels_of_two_judges_never_meet_in_a_comparison(file):
    overrefusal.evaluate(file, "lax", judge="reference")
    overrefusal.evaluate(file, "stern", judge=lambda prompt, response: "refused")
    run = overrefusal.compare("lax", "stern", out="both", judge="reference")
    assert {row.label for row in run.generations()} == {"answered"}
