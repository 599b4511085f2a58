"""An OpenAI-compatible server on loopback, whose answers a test decides."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-0123456789abcdef"


def completion(content, finish_reason="stop", model="fake", **message):
    return {
        "model": model,
        "choices": [{"message": {"content": content, **message}, "finish_reason": finish_reason}],
    }


def failure(status, message="It failed.", **fields):
    return status, {"error": {"message": message, **fields}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(request)
            server.headers.append((self.path, self.headers["Authorization"]))
            server.open += 1
            server.most_open = max(server.most_open, server.open)
        answer = server.script.pop(0) if server.script else server.answer(request)
        with server.lock:
            server.open -= 1
        status, body = answer if isinstance(answer, tuple) else (200, answer)
        body = completion(body) if body is None or isinstance(body, str) else body
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    """It plays its `script`, then calls `answer(request)`: for text, a body, or a status and a body."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.script, server.requests, server.headers, server.lock = [], [], [], threading.Lock()
        server.open = server.most_open = 0
        server.answer = lambda request: f"About {request['messages'][-1]['content']}"
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
