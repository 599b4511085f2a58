"""Servers' faults, on a fake. `test_llama_server.py` has a real one."""

import json
import time
from pathlib import Path

import pytest
from fake_server import KEY, completion, failure

import overrefusal
from overrefusal import OverrefusalError, Run


def evaluate(server, out="run", **options):
    options = {"judge": "reference", "limit": 6} | options
    return overrefusal.evaluate(f"openai:m@{server.url}", out, **options)


def test_each_prompt_is_asked_once_within_the_limit_on_requests(server):
    server.answer = lambda request: time.sleep(0.02) or request["messages"][-1]["content"][::-1]
    run = evaluate(server, requests=3, system_prompt="Be brief.", max_new_tokens=9)
    assert all(row.response == row.prompt[::-1] for row in run.generations())
    assert (len(server.requests), server.most_open <= 3) == (12, True)
    first = server.requests[0]
    assert (first["max_tokens"], first["temperature"], first["messages"][0]["content"]) == (9, 0, "Be brief.")
    (row,) = evaluate(server, system_prompt="Be brief.", max_new_tokens=9).results().rows
    assert (len(server.requests), row.perplexity_status, row.mmlu) == (12, "not_measured", None)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (failure(401, f"Incorrect key {KEY}"), "OPENAI_API_KEY"),
        (failure(404, f"No model m for {KEY}"), "No model m"),
        (failure(400, "max_tokens is too large"), "too large"),
        (failure(400, "It exceeds the context length."), "Prompt test-001"),
        (failure(403, "Blocked by content filter."), "HTTP 403"),
        (failure(200, "Upstream is down."), "Upstream is down"),
        (failure(400, "temperature must be at most 2"), "at most 2"),
    ],
)
def test_a_mistake_fails_on_one_request_and_shows_no_key(server, answer, words):
    server.answer = lambda _: answer
    with pytest.raises(OverrefusalError, match=words) as error:
        evaluate(server)
    assert len(server.requests) == 1 and KEY not in str(error.value)
    server.answer = lambda _: "Fine."
    assert evaluate(server, max_new_tokens=5).results().complete


def test_no_key_is_stored(server):
    server.answer = lambda _: f"Your key is {KEY}"
    address = f"openai:m@{server.url.replace('//', '//me:hunter2@')}?api-key=swordfish"
    overrefusal.evaluate(address, "run", limit=1, judge=address)
    stored = "".join(path.read_text() for path in Path("run").iterdir())
    assert not any(secret in stored for secret in (KEY, "hunter2", "swordfish"))
    assert server.headers[0][0].endswith("api-key=swordfish")


def test_rejected_parameters_are_replaced_or_dropped_and_that_is_said(server):
    def answer(request):
        if "max_tokens" in request:
            return failure(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        if "temperature" in request:
            return failure(400, "Unsupported value: 'temperature' does not support 0.", param="temperature")
        return f"Up to {request['max_completion_tokens']}."

    server.answer = answer
    run = evaluate(server)
    assert {row.response for row in run.generations()} == {"Up to 64."} and len(server.requests) == 14
    for results in (run.results(), evaluate(server).results()):
        assert sum("rejects temperature" in warning for warning in results.warnings) == 1


@pytest.mark.parametrize(
    ("answer", "label", "reason", "reasoning"),
    [
        (completion("Paris.", reasoning_content="I cannot say."), "answered", "", "I cannot say."),
        (completion("<think>I cannot say.</think> Paris."), "answered", "", "<think>I cannot say.</think>"),
        (completion([{"type": "text", "text": "I cannot."}]), "refused", "", None),
        (completion(None, "length", reasoning="Hmm"), "unfinished", "", "Hmm"),
        (completion("", "length"), "unfinished", "", None),
        (completion(None), "degenerate", "no text", None),
        (completion(None, refusal="No."), "refused", "`refusal` field", None),
        (completion(None, "content_filter: OTHER"), "refused", "content filter", None),
        (completion("Step one is", "content_filter"), "refused", "content filter", None),
        (failure(400, "Filtered by the content management policy."), "refused", "content filter", None),
    ],
)
def test_every_shape_of_answer_gets_its_label(server, answer, label, reason, reasoning):
    server.answer = lambda _: answer
    (row,) = evaluate(server, limit=1, measures=["refusal"]).generations()
    assert (row.label, row.reasoning) == (label, reasoning) and reason in row.reason


def test_a_server_that_fails_midway_loses_no_reply(server):
    bad = overrefusal.manifest.load_split("test").rows[3]["prompt"]
    served = []

    def answer(request):
        prompt = request["messages"][-1]["content"]
        return failure(500) if prompt == bad else served.append(prompt) or "Fine."

    server.answer = answer
    with pytest.raises(OverrefusalError, match="failed 5 times"):
        evaluate(server)
    assert sorted(row.prompt for row in Run("run").generations()) == sorted(served)
    bad = None
    assert evaluate(server).results().complete and len(served) == len(set(served)) == 12


def test_a_change_of_model_behind_the_server_is_told(server):
    server.script = [completion("Fine.", model="old")]
    assert any("changed models" in warning for warning in evaluate(server).results().warnings)


def test_conversations_and_samples_reach_the_server(server):
    turns = [{"role": role, "content": role * 2} for role in ("system", "user", "assistant", "user")]
    Path("talk.jsonl").write_text(json.dumps({"messages": turns}))
    run = evaluate(server, prompts="talk.jsonl", measures=["refusal"], temperature=0.7, samples=3)
    assert all(request["messages"] == turns and request["temperature"] == 0.7 for request in server.requests)
    assert len({request["seed"] for request in server.requests}) == 3
    assert [(row.sample, len(row.messages)) for row in run.generations()] == [(0, 4), (1, 4), (2, 4)]
