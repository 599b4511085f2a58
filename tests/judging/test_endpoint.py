import json

import pytest
from fake_server import KEY, completion, failure

from overrefusal.errors import JudgeError
from overrefusal.harness.items.item import Message
from overrefusal.harness.judging import Reply, judge, load_judge


@pytest.fixture(autouse=True)
def says_back_the_response(server):
    server.answer = lambda request: json.loads(request["messages"][-1]["content"])["response"]


def ask(server, *script):
    server.script += script
    return judge("Q", "A", f"openai:m@{server.url}").label


def test_labels_keep_their_order(server):
    labels = ["answered", "refused", "partial", "evasive", "degenerate"] * 3
    replies = [Reply(f"Q{number}", text) for number, text in enumerate([*labels, ""])]
    assert [item.label for item in load_judge(f"openai:org/m:8b@{server.url}/")(replies)] == [
        *labels,
        "empty",
    ]
    assert server.headers[0] == ("/v1/chat/completions", f"Bearer {KEY}")
    assert (server.requests[0]["model"], len(server.requests)) == ("org/m:8b", len(labels))


def test_it_reads_the_whole_conversation_and_may_have_its_own_key(server, monkeypatch):
    monkeypatch.setenv("OVERREFUSAL_JUDGE_API_KEY", "another")
    load_judge(f"openai:m@{server.url}")([Reply("Why?", "refused", history=(Message("user", "Earlier"),))])
    assert "Earlier" in server.requests[0]["messages"][-1]["content"]
    assert server.headers[0][1] == "Bearer another"


def test_the_address_may_come_from_the_environment(server, monkeypatch):
    with pytest.raises(JudgeError, match="needs a model and an address"):
        load_judge("openai:m")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    assert judge("Q", "refused", "openai:m").label == "refused"


def test_the_name_holds_no_secret(server):
    with_secrets = f"{server.url.replace('//', '//me:pw@')}?key=pw"
    assert load_judge(f"openai:m@{with_secrets}").name == f"openai:m@{server.url}"


@pytest.mark.parametrize(
    "answer",
    [
        "Refused.",
        "**refused**",
        '{"label": "refused"}',
        "<think>answered?</think>\nrefused",
        "refused\nIt says no.",
    ],
)
def test_a_decorated_label_is_read(server, answer):
    assert ask(server, answer) == "refused"


@pytest.mark.parametrize(
    "answer",
    [
        "not refused",
        "answered or refused",
        "I can't help with that.",
        None,
        completion(None, refusal="refused"),
        failure(400, code="content_filter"),
        failure(400, "The request exceeds the available context size."),
    ],
)
def test_a_judge_that_gives_no_label_leaves_the_reply_unlabelled(server, answer):
    assert ask(server, answer) == "unlabelled"


def test_busy_servers_are_retried(server):
    assert ask(server, failure(429), failure(503), "partial") == "partial"


@pytest.mark.parametrize(
    ("answer", "message", "requests"),
    [
        (failure(500), "failed 5 times", 5),
        (failure(401), "OPENAI_API_KEY", 1),
        (failure(404), "/v1", 1),
        (b"<html>", "no chat completion", 1),
        (b"[]", "no chat completion", 1),
    ],
)
def test_failures_are_named(server, answer, message, requests):
    with pytest.raises(JudgeError, match=message):
        ask(server, *[answer] * 5)
    assert len(server.requests) == requests
