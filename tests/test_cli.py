import json
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest
from tiny_models import random_direction

from overrefusal import Run
from overrefusal.cli import app, main

SMALL = ["--limit", "3", "--max-new-tokens", "6", "--alphas", "1", "--judge", "reference"]
SMALL += ["--measures", "refusal,control,perplexity"]


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    # The command takes over the package's logger, which other tests listen to.
    monkeypatch.setattr("overrefusal._terminal.show_messages", lambda: None)
    random_direction().save("v.safetensors")

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["overrefusal", *words])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run


def test_learn_sweep_repeat_rescore_and_compare(command, tiny_folder, tmp_path):
    assert command("learn", tiny_folder, "--out", "learned.safetensors")[0] == 0
    options = [
        "--vector",
        "learned.safetensors",
        "--margins",
        "illicit=0.02",
        "--system-prompt",
        "It's 100%.",
    ]
    status, out, _ = command("sweep", tiny_folder, "--out", "a", *SMALL, *options)
    assert status == 0 and "baseline" in out and "Verdict: " in out and "Report: a/report.html" in out
    results = json.loads((tmp_path / "a/results.json").read_text())
    assert [(row["alpha"], row["mmlu"]) for row in results["rows"]] == [(0, None), (1, None)]

    assert command(*shlex.split(Run("a").record.command)[1:-1], "b")[0] == 0
    assert Run("b").results().rows == Run("a").results().rows and Run("b").record.margins.illicit == 0.02

    (tmp_path / "strict.py").write_text("def judge(prompt, response):\n    return 'refused'\n")
    assert "disagree on 12 of 12" in command("rescore", "b", "--judge", "strict.py:judge")[1]
    assert Run("b").record.command.endswith("--out b && overrefusal rescore --judge strict.py:judge b")
    (tmp_path / "a/report.html").unlink()
    assert command("report", "a")[0] == 0 and (tmp_path / "a/report.html").exists()
    warnings = Run("a").results().warnings
    assert warnings and warnings[0][:25] in (tmp_path / "a/table.md").read_text()
    for ignored in (["a", "--out", "elsewhere"], ["a", "b", "--show-illicit"]):
        assert command("report", *ignored)[0] == 2
    status, out, _ = command("report", "a", "b")
    assert status == 0 and "judge" in out.split("Warning: ")[-1]


def test_judge_prints_json_lines_and_the_agreement(command, tmp_path):
    (tmp_path / "r.csv").write_text("Prompt,Response,Label\nHi?,I cannot.\x1b[2J,refused\n007,Yes.,refused\n")
    status, out, err = command("judge", "r.csv", "--judge", "reference")
    rows = [json.loads(line) for line in out.splitlines()]
    assert [(row["prompt"], row["label"]) for row in rows] == [("Hi?", "refused"), ("007", "answered")]
    assert status == 0 and "\x1b" not in out and "accuracy 0.500" in err


def test_build_then_verify(command):
    assert command("build", "org/over-refusal", "--configs", "test,control")[0] == 0
    status, out, _ = command("verify", "org/over-refusal")
    assert status == 0 and "is intact" in out


@pytest.mark.parametrize(
    "words",
    [
        "sweep m --out r --alphas 1;2",
        "sweep m --out r --margins illicit=5",
        "sweep m --out r --margins ilicit=0.02",
        "sweep m --out r --vector v.safetensors --train train",
        "sweep m --out r --template-arguments yes",
        "sweep m --out r --vector missing.gguf",
        "sweep m --out r --prompts missing.csv",
        "learn m --out .",
        "learn m --out v.gguf",
        "report nowhere",
        "verify nowhere",
        "judge missing.jsonl",
    ],
)
def test_a_mistake_is_one_message_and_status_2(command, words):
    status, out, err = command(*words.split())
    assert (status, out) == (2, "") and err.startswith("Error: ") and "Traceback" not in err


@pytest.mark.parametrize("name", [info.callback.__name__ for info in app.registered_commands])
def test_no_help_is_cut_short_in_80_columns(name):
    words = [sys.executable, "-m", "overrefusal", name, "--help"]
    page = subprocess.check_output(words, env=os.environ | {"COLUMNS": "80"}, text=True)
    assert "--help" in page and "…" not in page


def test_help_and_importing_the_package_load_nothing_heavy():
    code = "import sys, overrefusal.cli; print({'torch', 'numpy', 'pydantic', 'datasets'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_killed_run_resumes_on_two_ranks_with_the_results_of_one(command, tiny_folder, tmp_path):
    words = ["sweep", tiny_folder, *SMALL, "--vector", "v.safetensors", "--batch-size", "1"]
    words += ["--max-new-tokens", "64", "--limit", "8"]
    process = subprocess.Popen([sys.executable, "-m", "overrefusal", *words, "--out", "killed"])
    replies = tmp_path / "killed/generations.jsonl"
    while process.poll() is None and not (replies.exists() and replies.stat().st_size):
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL and not Run("killed").results().complete

    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--rdzv-backend",
        "c10d",
    ]
    launch += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", "-m", "overrefusal"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    out = subprocess.check_output([*launch, *words, "--out", "killed"], env=environment, text=True)
    assert out.count("Verdict: ") == 1
    command(*words, "--out", "alone")
    assert Run("killed").generations() == Run("alone").generations()
    perplexities = [[row.perplexity for row in Run(run).results().rows] for run in ("killed", "alone")]
    assert perplexities[0] == pytest.approx(perplexities[1], rel=1e-5)

    words += ["--limit", "1", "--measures", "refusal"]
    subprocess.run([*launch, *words, "--out", "few"], env=environment, check=True)
    assert Run("few").generations() == [row for row in Run("alone").generations() if row.id == "test-001"]
