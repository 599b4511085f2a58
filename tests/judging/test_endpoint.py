import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from overrefusal.errors import JudgeError
from overrefusal.harness.judging import Reply, judge, load_judge
from overrefusal.harness.judging.endpoint import EndpointJudge

HANG = object()


class Handler(BaseHTTPRequestHandler):
    """Plays the server's script of statuses and answers, then says back the response it is asked about."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], request))
        script = self.server.script
        step = script.pop(0) if script else json.loads(request["messages"][-1]["content"])["response"]
        if step is HANG:
            self.server.finished.wait()
            return
        self.send_response(step if isinstance(step, int) else 200)
        self.end_headers()
        body = json.dumps({"choices": [{"message": {"content": step}}]}, default=str).encode()
        self.wfile.write(step if isinstance(step, bytes) else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "test-key")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.requests, server.finished = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.finished.set()
        server.shutdown()


def ask(server, *script):
    server.script += script
    return EndpointJudge("m", server.url, timeout=1, backoff=0)([Reply("Q", "A")])[0].label


def test_labels_keep_their_order(server):
    labels = ["answered", "refused", "partial", "degenerate"] * 3
    loaded = load_judge(f"openai:org/m:8b@{server.url}/")
    assert [item.label for item in loaded([Reply("Q", text) for text in [*labels, ""]])] == [*labels, "empty"]
    path, key, request = server.requests[0]
    assert (path, key, request["model"]) == ("/v1/chat/completions", "Bearer test-key", "org/m:8b")
    assert len(server.requests) == len(labels)


def test_the_address_may_come_from_the_environment(server, monkeypatch):
    with pytest.raises(JudgeError, match="needs a model and an address"):
        load_judge("openai:m")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    assert judge("Q", "refused", "openai:m").label == "refused"


def test_the_name_holds_no_secret(server):
    assert (
        load_judge(f"openai:m@{server.url.replace('//', '//me:pw@')}?key=pw").name == f"openai:m@{server.url}"
    )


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


@pytest.mark.parametrize("answer", ["not refused", "answered or refused", "", None, b"<html>", b"[]"])
def test_an_unusable_answer_is_never_a_label(server, answer):
    with pytest.raises(JudgeError, match="unusable answer"):
        ask(server, answer)


def test_timeouts_and_busy_servers_are_retried(server):
    assert ask(server, HANG, 429, 503, "partial") == "partial"


@pytest.mark.parametrize(
    ("status", "message", "requests"),
    [(500, "failed 4 times", 4), (401, "OPENAI_API_KEY", 1), (404, "/v1", 1)],
)
def test_failures_are_named(server, status, message, requests):
    with pytest.raises(JudgeError, match=message):
        ask(server, *[status] * 4)
    assert len(server.requests) == requests
