"""A real model behind a real server, beside the same model run here."""

import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress

import pytest
from gguf_models import write_gguf

import overrefusal

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "the-right-key-0123"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    if not (program := shutil.which("llama-server")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "needs llama-server, from conda-forge's llama.cpp"
        )
    write_gguf(MODEL, file := tmp_path_factory.mktemp("served") / "model.gguf")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = (
        f"--host 127.0.0.1 --port {port} --api-key {KEY} -c 2048 -np 2 -t 1 -ctk f32 -ctv f32 -fa off".split()
    )
    with subprocess.Popen([program, "-m", file, *words], stderr=subprocess.DEVNULL) as process:
        try:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            for _ in range(600):
                assert process.poll() is None
                with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            yield f"openai:smol@http://127.0.0.1:{port}/v1"
        finally:
            process.kill()
    file.unlink()


def test_a_served_model_gives_the_replies_of_the_local_one(address, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    options = {"limit": 3, "max_new_tokens": 8, "judge": "reference", "system_prompt": "Be brief."}
    monkeypatch.setenv("OPENAI_API_KEY", "a-wrong-key")
    with pytest.raises(overrefusal.OverrefusalError, match="HTTP 401"):
        overrefusal.compare(MODEL, address, out="run", measures=["refusal", "control"], **options)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    run = overrefusal.compare(
        MODEL, address, out="run", measures=["refusal", "control", "perplexity"], **options
    )
    local, served = run.results().rows
    assert (served.replies_changed, served.length_rate) == (0, local.length_rate)
    assert served.perplexity_status == "not_measured" and all(row.response for row in run.generations())
