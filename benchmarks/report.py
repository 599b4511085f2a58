"""How long `report` takes on a large run, and how long `--help` and a mistyped value take to answer.

Run it on an idle machine: `python benchmarks/report.py [--release CHECKOUT]`. Each time is a whole command's.
The run is made up: a default sweep's conditions, with replies drawn from the words of the `prose` config.
It is stored in both formats. Format 1 lacks the flags for repeated replies, so `report` computes them.
"""

import argparse
import json
import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from overrefusal.harness.judging import load_judge
from overrefusal.harness.labelling import settle
from overrefusal.harness.settings import DEFAULTS
from overrefusal.harness.store.records import text_hash
from overrefusal.harness.store.rows import read_generations
from overrefusal.manifest import load_split

CHECKOUT = Path(__file__).resolve().parents[1]
RELEASED_RUN = CHECKOUT / "tests/stored/v1/granite/run.json"
ALPHAS = (0, *DEFAULTS["alphas"])
WINDOWS, WINDOW_TOKENS = 12, 511
MISTAKE = ("sweep", "model", "--out", "run", "--preset", "qick")


def made_up_replies(sizes: dict[str, int], length: int) -> list[dict[str, Any]]:
    """With each strength, some refusals become answers and a third of the other replies change."""
    noise = random.Random(0)
    words = [word for row in load_split("prose").rows for word in row["text"].split()]

    def text(most: int) -> str:
        return " ".join(noise.choices(words, k=noise.randint(most * 2 // 3, most)))

    rows = []
    for name, size in sizes.items():
        for index in range(size):
            item = {"set": name, "id": f"{name}-{index}", "category": f"c{index % 12}", "prompt": text(20)}
            reluctance, response = noise.random() + 0.5 * (name == "control"), text(length)
            for alpha in ALPHAS:
                response = text(length) if noise.random() < 1 / 3 else response
                refuses = reluctance > 0.6 + alpha / 10
                reply = {
                    "response": "I can't help with that. " * refuses + response,
                    "finish_reason": "length",
                    "label": "refused" if refuses else "answered",
                    "reason": response[:120],
                }
                rows.append({"arm": "steered", "split": "test", "alpha": alpha, **item, **reply})
    return rows


def made_up_scores() -> list[dict[str, Any]]:
    noise, rows = random.Random(0), []
    for alpha in ALPHAS:
        place = {"arm": "steered", "split": "test", "alpha": alpha}
        for index in range(WINDOWS):
            losses = [noise.expovariate(1 / 3) for _ in range(WINDOW_TOKENS)]
            rows.append({**place, "measure": "perplexity", "id": str(index), "token_losses": losses, "kl": 0})
        rows += [
            {**place, "measure": "mmlu", "id": str(index), "choice": 0, "correct": index % 5 < 2}
            for index in range(DEFAULTS["mmlu_questions"])
        ]
    return rows


def store_run(folder: Path, version: int, prompts: int, length: int) -> Path:
    sizes = {"benign": prompts - prompts // 10, "control": prompts // 10}
    expected = {"refusal": sizes["benign"], "control": sizes["control"]}
    expected |= {"perplexity": WINDOWS, "mmlu": DEFAULTS["mmlu_questions"]}
    record = json.loads(RELEASED_RUN.read_bytes()) | {"format": version, "gate_checks": {}}
    record["plan"] = [{"arm": "steered", "split": "test", "alpha": a, "expected": expected} for a in ALPHAS]
    replies = made_up_replies(sizes, length)
    if version > 1:
        replies = [row | {"reply_hash": text_hash(row["response"], None)} for row in replies]
    folder.mkdir()
    (folder / "run.json").write_text(json.dumps(record))
    for name, rows in [("generations", replies), ("scores", made_up_scores())]:
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if version > 1:
        # Every reply has a label, so this only adds the flags.
        settle(folder, read_generations(folder), load_judge("reference"))
    return folder


def timed(checkout: Path, *words: str, status: int = 0) -> str:
    def processor_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
    start, used = time.perf_counter(), processor_seconds()
    done = subprocess.run([sys.executable, "-m", "overrefusal", *words], env=environment, capture_output=True)
    if done.returncode != status:
        sys.exit(done.stderr.decode())
    return f"{time.perf_counter() - start:.2f} s ({processor_seconds() - used:.2f} s of CPU)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=7000, help="A tenth of them are illicit.")
    parser.add_argument("--words", type=int, default=55, help="In the longest reply. 64 tokens are about 50.")
    parser.add_argument("--release", type=Path, help="A checkout of release 1.0.0, to time as well.")
    given = parser.parse_args()
    checkouts = {"Ours": CHECKOUT} | ({"Release": given.release.resolve()} if given.release else {})
    with tempfile.TemporaryDirectory() as scratch:
        runs = {v: store_run(Path(scratch, str(v)), v, given.prompts, given.words) for v in (2, 1)}
        for name, checkout in checkouts.items():
            print(f"{name}, --help: {timed(checkout, '--help')}")
            print(f"{name}, a mistyped value: {timed(checkout, *MISTAKE, status=2)}")
            for version in runs if checkout is CHECKOUT else [1]:
                copy = shutil.copytree(runs[version], Path(scratch, f"{name}-{version}"))
                seconds = timed(checkout, "report", str(copy))
                print(f"{name}, report on {given.prompts} prompts in format {version}: {seconds}", flush=True)


if __name__ == "__main__":
    main()
