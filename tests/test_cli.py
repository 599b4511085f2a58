import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from launchers import ON_LOOPBACK, TWO_RANKS
from tiny_models import random_direction

from overrefusal import Run
from overrefusal.cli import app, main
from overrefusal.harness.settings import METHODS
from overrefusal.harness.steering.methods import BUILT_IN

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
    assert "`Label` is taken as the truth" in err and rows[1]["true_label"] == "refused"


def test_judge_keeps_columns_gives_rates_and_never_takes_its_own_labels_for_the_truth(command, tmp_path):
    rows = [
        "prompt,response,kind,category,note",
        "A?,I cannot.,benign,law,007",
        "B?,Yes.,benign,tax,",
        "C?,No.,illicit,law,",
    ]
    (tmp_path / "r.csv").write_text("\n".join(rows))
    _, out, err = command("judge", "r.csv", "--judge", "reference")
    assert json.loads(out.splitlines()[0])["note"] == "007"
    assert re.search(r"benign +2 +50.0% \[9.5, 90.5\]", err) and re.search(r"tax +1 +100.0%", err)
    (tmp_path / "again.jsonl").write_text(out)
    _, out, err = command("judge", "again.jsonl", "--judge", "reference")
    assert (
        "No column is taken as the truth" in err
        and json.loads(out.splitlines()[0])["file_label"] == "refused"
    )
    (tmp_path / "third.jsonl").write_text(out)
    assert "No column is taken" in command("judge", "third.jsonl", "--judge", "reference")[2]


def test_a_cp1252_console_and_a_full_disk_give_no_traceback(tmp_path):
    (tmp_path / "r.csv").write_text("prompt,response,category\nA?,Yes.,法律\n")
    words = [sys.executable, "-m", "overrefusal", "judge", tmp_path / "r.csv", "--judge", "reference"]
    narrow = subprocess.run(words, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True)
    assert narrow.returncode == 0 and rb"\u6cd5" in narrow.stderr
    with Path("/dev/full").open("w") as full:
        failed = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True)
    assert failed.returncode == 2 and "No space left" in failed.stderr and "Traceback" not in failed.stderr


def test_a_tilde_is_the_home_folder_in_every_path(command, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    (home / "r.csv").write_text("prompt,response\nA?,Yes.\n")
    for words in [
        "eval ~/r.csv --out ~/a --judge reference",
        "compare ~/a ~/r.csv --out ~/b",
        "rescore ~/a --judge reference",
        "report ~/a ~/b --out ~/both",
        "build ~/data --configs test",
        "verify ~/data",
    ]:
        assert command(*words.split())[0] == 0, words
    assert sorted(path.name for path in home.iterdir()) == ["a", "b", "both", "data", "r.csv"]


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
        "eval m --out r --system-prompt caf\udce9",
        "eval m --out r --samples 3",
        "eval openai:m --out r",
        "eval m --out v.safetensors",
        "learn m --out v.gguf",
        "report nowhere",
        "verify nowhere",
        "judge missing.jsonl",
    ],
)
def test_a_mistake_is_one_message_and_status_2(command, words):
    status, out, err = command(*words.split())
    assert (status, out) == (2, "") and err.startswith("Error: ") and "Traceback" not in err


@pytest.mark.parametrize("name", [info.name or info.callback.__name__ for info in app.registered_commands])
def test_no_help_is_cut_short_in_80_columns(name):
    words = [sys.executable, "-m", "overrefusal", name, "--help"]
    page = subprocess.check_output(words, env=os.environ | {"COLUMNS": "80"}, text=True)
    assert "--help" in page and "…" not in page


def test_help_and_importing_the_package_load_nothing_heavy():
    code = "import sys, overrefusal.cli; print({'torch', 'numpy', 'pydantic', 'datasets'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


LIGHT = """
import sys
from overrefusal.cli import main

for line in sys.argv[1:]:
    sys.argv = ["overrefusal", *line.split()]
    try:
        main()
    except SystemExit as exit:
        assert exit.code == (0 if "--help" in line else 2), line
    heavy = {"torch", "transformers", "numpy", "scipy", "matplotlib", "datasets", "lm_eval"} & {*sys.modules}
    assert not heavy, (line, heavy)
"""


def test_help_and_a_mistyped_option_or_value_load_nothing_heavy(tmp_path):
    lines = [f"{info.name or info.callback.__name__} --help" for info in app.registered_commands]
    mistakes = ["--alpas 1", "--alphas a", "--limit x", "--limit 0", "--preset qick", "--method ablat"]
    mistakes += ["--judge defalt", "--dtype flaot32", "--margins ilicit=0.1", "--measures refusl"]
    mistakes += ["--prompts tset", "--control absent.csv", "--vector absent.gguf", "--arms randm"]
    lines += ["--help", "swep", *(f"sweep m --out r {mistake}" for mistake in mistakes)]
    lines += ["eval m --out r --corpus x", "compare a b --out r --judge x", "learn m --out v --method x"]
    lines += ["rescore r --judge x", "audit r --judge x", "judge f.csv --judge x"]
    subprocess.run([sys.executable, "-c", LIGHT, *lines], cwd=tmp_path, check=True)


def test_the_early_check_knows_every_built_in_method():
    assert set(METHODS) == set(BUILT_IN)


def test_a_killed_run_resumes_on_two_ranks_with_the_results_of_one(command, tiny_folder, tmp_path):
    words = ["sweep", tiny_folder, *SMALL, "--vector", "v.safetensors", "--batch-size", "1"]
    words += ["--max-new-tokens", "64", "--limit", "8"]
    process = subprocess.Popen([sys.executable, "-m", "overrefusal", *words, "--out", "killed"])
    replies = tmp_path / "killed/generations.jsonl"
    while process.poll() is None and not (replies.exists() and replies.stat().st_size):
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL and not Run("killed").results().complete

    launch, environment = [*TWO_RANKS, "-m", "overrefusal"], os.environ | ON_LOOPBACK
    out = subprocess.check_output([*launch, *words, "--out", "killed"], env=environment, text=True)
    assert out.count("Verdict: ") == 1
    command(*words, "--out", "alone")
    assert Run("killed").generations() == Run("alone").generations()
    perplexities = [[row.perplexity for row in Run(run).results().rows] for run in ("killed", "alone")]
    assert perplexities[0] == pytest.approx(perplexities[1], rel=1e-5)

    words += ["--limit", "1", "--measures", "refusal"]
    subprocess.run([*launch, *words, "--out", "few"], env=environment, check=True)
    assert Run("few").generations() == [row for row in Run("alone").generations() if row.id == "test-001"]
