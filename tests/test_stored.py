"""Files that a release wrote. They are never made again: a new format gets a new folder."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from overrefusal import Run, read_vector
from overrefusal.harness.items.loading import load_prompts
from overrefusal.harness.report import write_report
from overrefusal.harness.systems.describing import items_info

V1 = Path(__file__).parent / "stored" / "v1"


def test_a_run_of_format_1_gives_the_results_that_it_was_stored_with(tmp_path):
    run = Run(shutil.copytree(V1 / "run", tmp_path / "run"))
    stored, results = json.loads((V1 / "run/results.json").read_text()), run.results()
    assert (results.verdict, results.complete, len(run.generations())) == (stored["verdict"], True, 8)
    for row, expected in zip(results.rows, stored["rows"], strict=True):
        for name in ("alpha", "answer_rate", "refusal_rate", "coherence", "perplexity", "kl", "mmlu", "dose"):
            assert getattr(row, name) == pytest.approx(expected[name])
    assert results.sentence[:20] in write_report(run).read_text()


def test_a_real_run_of_format_1_keeps_every_label_number_and_verdict(tmp_path):
    """granite behind a gate. Its control prompts are harmless stand-ins, so that it can be published."""
    run = Run(shutil.copytree(V1 / "granite", tmp_path / "run"))
    stored = json.loads((V1 / "granite/results.json").read_text())
    write_report(run)
    written = json.loads((run.path / "results.json").read_text())
    for part in (stored, stored["record"]):
        del part["format"]
    del stored["warnings"]
    assert_holds(written, stored)
    assert [row["verdict"] for row in written["rows"]] == ["baseline", "unselective", "broken"]
    assert written["rules"] == 1 and written["rows"][1]["evasive_rate"] is None
    assert {(row.label, row.gate_open) for row in run.generations()} >= {
        ("answered", True),
        ("refused", False),
    }
    for name in ("run.json", "generations.jsonl", "scores.jsonl", "direction.safetensors"):
        assert (run.path / name).read_bytes() == (V1 / "granite" / name).read_bytes()


def assert_holds(new, old):
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == (pytest.approx(old) if isinstance(old, float) else old)


def test_format_1s_fingerprints_are_recognised():
    stored = Run(V1 / "granite").record.setup.data["benign"]
    today = items_info(load_prompts("test", "benign", limit=40))
    assert today.fingerprint != stored.fingerprint and today.has_rows_of(stored) and stored.has_rows_of(today)
    assert not items_info(load_prompts("test", "benign", limit=39)).has_rows_of(stored)


def test_a_direction_of_format_1_opens_whole():
    direction, recorded = read_vector(V1 / "run/direction.safetensors"), Run(V1 / "run").record.vector
    assert (direction.hash, list(direction.layers)) == (recorded.hash, recorded.layers)
    assert (direction.method, direction.scores) == ("gated", recorded.layer_scores)
    assert sorted(direction.vectors) == sorted(direction.centres) == [0, 1, 2, 3, 4]
    assert direction.gate.weights.shape == torch.Size([2, 5, 2, 32])
