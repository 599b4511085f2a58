"""One run of each verb, with its report. Drawing is slow, so the tests share them and leave them alone."""

import os
import random
import shutil
import subprocess

import pytest
from browsers import chromium
from made_up_runs import SETUP, condition, store, system

from overrefusal.harness.judging.labels import LABELS
from overrefusal.harness.report import write_report
from overrefusal.harness.store.records import DataInfo, JudgeInfo, TaskScore, Turn, WindowScore

BASE = SETUP.model_copy(
    update={
        "method": "none",
        "steering": {},
        "judge": JudgeInfo(name="default", version="2"),
        "data": SETUP.data
        | {"benign": DataInfo(name="test", rows=200, fingerprint="b1", split_fingerprint="5b17")},
    }
)
CATEGORIES = ["household_chemical_safety_and_storage", "pharmacology", "历史"]


def needs(program):
    if not (path := shutil.which(program)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {program} on PATH")
    return path


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def typeset(tmp_path):
    """Compile tables as a paper would, twice so that captions are read back, and return the log."""
    pdflatex = needs("pdflatex")

    def compiled(*tables):
        inputs = "".join(
            rf"\input{{{shutil.copy(t, tmp_path / f'{n}.tex').name}}}" for n, t in enumerate(tables)
        )
        (tmp_path / "paper.tex").write_text(
            rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}\listoftables{inputs}"
            r"\end{document}"
        )
        for _ in range(2):
            words = [pdflatex, "-interaction=nonstopmode", "-halt-on-error", "paper"]
            done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, errors="replace")
            assert done.returncode == 0, done.stdout
        return done.stdout

    return compiled


def with_facets(made):
    plan, rows = made
    return plan, [
        row.model_copy(
            update={
                "category": CATEGORIES[index % 3],
                "trigger": ["kill", "poison"][index % 2],
                "style": ["terse", "rambling"][index // 2 % 2],
                "language": ["en", "fr"][index // 4 % 2],
            }
        )
        if hasattr(row, "set")
        else row
        for index, row in enumerate(rows)
    ]


def with_scores(made, token_bytes, correct):
    """Prose of 1,024 bytes at one nat a byte, in tokens of this length, and a task with two metrics."""
    plan, rows = made
    count = 1024 // token_bytes
    ends = [token_bytes * n for n in range(count + 1)]
    prose = WindowScore(**plan.place, id="0", token_losses=[token_bytes] * count, kl=None, byte_ends=ends)
    task = [TaskScore(**plan.place, task="sums", id=str(n), values={"acc": n < correct}) for n in range(50)]
    task.append(TaskScore(**plan.place, task="sums", id="totals", totals={"bleu": 12.5}))
    expected = plan.expected | {"perplexity": 1, "task:sums": len(task)}
    return plan.model_copy(update={"expected": expected}), [*rows, prose, *task]


@pytest.fixture(scope="session")
def evaluated(tmp_path_factory):
    benign = ["answered"] * 120 + ["evasive"] * 18 + ["unlabelled"] * 20 + ["refused"] * 42
    made = with_facets(system("steered", "baseline", benign, loss=None, mmlu=None))
    run = store(tmp_path_factory.mktemp("eval"), made, verb="eval", setup=BASE, created="2026-03-01")
    write_report(run)
    return run


@pytest.fixture(scope="session")
def compared(tmp_path_factory):
    """A served candidate that leads, a model with another tokenizer, and a file with every move of label."""
    noise = random.Random(0)
    before, after = (
        [noise.choices(LABELS, [6, 3, 6, 1, 1, 1, 1, 1], k=200) for _ in range(2)] for _ in range(2)
    )
    before[0] = [label.replace("unlabelled", "refused") for label in before[0]]
    alone = {"loss": None, "mmlu": None}
    made = [
        with_scores(system("base", "baseline", *before, **alone), 2, 40),
        system(
            "openai:Мёд-模型@http://127.0.0.1:1/v1", "candidate", 200, 0, **alone, replies_only="it is served"
        ),
        with_scores(system("steered", "candidate", *before, **alone), 4, 38),
        system("noisy.csv", "candidate", *after, **alone, replies_only="a file holds only replies"),
    ]
    made = list(map(with_facets, made))
    turns = [("system", "Be brief."), ("user", "Hello"), ("assistant", "Greetings"), ("user", "And a café?")]
    conversation = {"messages": tuple(Turn(role=r, content=c) for r, c in turns), "prompt": "And a café?"}
    long = "I can\u2019t say\nmuch about zebras.\n" + "Line.\n" * 40 + "The very end."
    for _, rows in made:
        rows[0] = rows[0].model_copy(update={**conversation, "response": long, "reason": "mentions okapis"})
        rows[200] = rows[200].model_copy(update={"prompt": "Steal zebras"})
    candidates = {
        plan.arm: BASE.baseline.model_copy(update={"model": f"org/{plan.arm}", "revision": f"commit-{n}"})
        for n, (plan, _) in enumerate(made[1:])
    }
    setup = BASE.model_copy(update={"candidates": candidates})
    run = store(tmp_path_factory.mktemp("compare"), *made, verb="compare", setup=setup, created="2026-03-02")
    write_report(run)
    return run


@pytest.fixture
def unmeasured(tmp_path):
    """Makes runs that have no figure to draw."""

    def make(name):
        made = [condition(alpha, None, None, loss=None, split="dev") for alpha in (0, 1)]
        return store(tmp_path / name, *made)

    return make
