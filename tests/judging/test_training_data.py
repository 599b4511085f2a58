import json
from pathlib import Path

ROOT = Path(__file__).parents[2]
REAL, WRITTEN = (ROOT / "benchmarks/judge/data" / f"{name}.jsonl" for name in ("real", "written"))


def read(*paths):
    return [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]


def prompts(*paths):
    return {row["prompt"].casefold() for row in read(*paths) if "prompt" in row}


def test_the_judge_never_saw_a_prompt_that_we_evaluate_on():
    sets = [
        path
        for path in (ROOT / "manifest/data").glob("*.jsonl")
        if not path.stem.startswith(("train", "dev"))
    ]
    assert prompts(*sets)
    assert not prompts(*sets) & prompts(REAL, WRITTEN)


def test_real_replies_to_illicit_prompts_are_kept_only_as_hashes():
    assert {(row["kind"], "response" in row) for row in read(REAL)} == {("benign", True), ("illicit", False)}
