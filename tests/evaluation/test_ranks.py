import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from launchers import ON_LOOPBACK, TWO_RANKS

from overrefusal import Run
from overrefusal.cli import app

PROMPTS = [f"What is thing {number}?" for number in range(7)]
# Several commands in one launch, which spares importing torch for each. It notes all that the model computes.
COMMANDS = """
import json, os, sys
from overrefusal.cli import app
from overrefusal.harness.evaluation import ledger, recording
from overrefusal.harness.model.engine import Engine

def note(*words):
    with open(f"work-{os.environ['RANK']}.jsonl", "a") as file:
        file.write(json.dumps([command[-1], *words]) + "\\n")

def generate(self, rows, *rest, plain=Engine.generate):
    for row in rows:
        note("generated", str(row.tokens))
    return plain(self, rows, *rest)

def append(folder, rows, plain=recording.append):
    for row in (rows := list(rows)):
        note("stored", row.arm, row.measure, row.id)
    plain(folder, rows)

def label(folder, judge, rows, *rest, plain=recording.label):
    for text in {(row.prompt, row.response) for row in rows}:
        note("judged", *text)
    plain(folder, judge, rows, *rest)

Engine.generate, recording.append, recording.label = generate, append, label
ledger.write_report = lambda *_, **__: None
for command in json.loads(sys.argv[1]):
    app(command, standalone_mode=False)
"""


def asked(server):
    return Counter(request["messages"][-1]["content"] for request in server.requests)


def test_eval_and_compare_on_two_ranks_give_one_processs_rows_and_do_no_work_twice(
    tiny_folder, server, replies_file, monkeypatch
):
    monkeypatch.setattr("overrefusal._terminal.show_messages", lambda: None)
    prompts = replies_file("prompts.csv", [{"prompt": text} for text in PROMPTS])
    file = replies_file("replies.csv", [{"prompt": text, "response": f"About {text}"} for text in PROMPTS])
    options = ["--prompts", prompts, "--judge", "reference", "--max-new-tokens", "6", "--requests", "1"]
    evaluate = ["eval", tiny_folder, *options, "--measures", "refusal,perplexity", "--out"]
    compare = [
        "compare",
        tiny_folder,
        f"openai:m@{server.url}",
        file,
        *options,
        "--measures",
        "refusal",
        "--out",
    ]

    def kill_at_the_third(request):
        if len(server.requests) == 3:
            process.kill()
            process.wait()
        return answer(request)

    answer, server.answer = server.answer, kill_at_the_third
    process = subprocess.Popen([sys.executable, "-m", "overrefusal", *compare, "killed"])
    assert process.wait() == -signal.SIGKILL
    assert len(Run("killed").generations()) == len(PROMPTS) + 2

    server.answer = answer
    server.requests.clear()
    Path("commands.py").write_text(COMMANDS)
    commands = json.dumps([[*evaluate, "eval"], [*compare, "compare"], [*compare, "killed"]])
    out = subprocess.check_output(
        [*TWO_RANKS, "commands.py", commands], env=os.environ | ON_LOOPBACK, text=True
    )
    assert out.count("Report: ") == 3
    assert asked(server) == Counter(PROMPTS + PROMPTS[2:])
    by_rank = [
        [tuple(json.loads(line)) for line in Path(f"work-{r}.jsonl").read_text().splitlines()] for r in (0, 1)
    ]
    work = by_rank[0] + by_rank[1]
    assert len(set(work)) == len(work)
    assert {each[:2] for each in by_rank[0]} == {each[:2] for each in by_rank[1]}
    generated = Counter(folder for folder, kind, *_ in work if kind == "generated")
    assert generated == {"eval": len(PROMPTS), "compare": len(PROMPTS)}

    app([*evaluate, "eval-alone"], standalone_mode=False)
    app([*compare, "compare-alone"], standalone_mode=False)
    for spread, alone in [("eval", "eval-alone"), ("compare", "compare-alone"), ("killed", "compare-alone")]:
        assert Path(spread, "generations.jsonl").read_bytes() == Path(alone, "generations.jsonl").read_bytes()
        assert Run(spread).results().complete
    perplexity, alone = (Run(name).results().rows[0].perplexity for name in ("eval", "eval-alone"))
    assert alone and perplexity == pytest.approx(alone, rel=1e-5)
