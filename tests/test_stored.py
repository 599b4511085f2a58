"""Files that a release wrote. They are never made again: a new format gets a new folder."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from shared_runs import lines

from overrefusal import Run, read_vector, verify
from overrefusal.harness.items.loading import load_prompts
from overrefusal.harness.report import write_report
from overrefusal.harness.systems.describing import items_info

V1 = Path(__file__).parent / "stored" / "v1"
V2 = V1.with_name("v2")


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


@pytest.mark.parametrize("name", ["sweep", "compare", "shared"])
def test_a_run_of_format_2_keeps_every_field_number_and_verdict(name):
    """granite. The sweep's control prompts are harmless stand-ins, and no illicit prompt gets help."""
    run, stored = Run(V2 / name), json.loads((V2 / name / "results.json").read_text())
    assert_holds(json.loads(run.results().model_dump_json()), without_wording(stored))
    for file, rows in [("generations.jsonl", run.generations()), ("scores.jsonl", run.scores())]:
        written = lines(run.path / file) if (run.path / file).exists() else []
        assert_holds([json.loads(row.model_dump_json()) for row in rows], written)
    assert stored["complete"] and (name == "sweep" or run.results().audit.used == 20)


def without_wording(part):
    if isinstance(part, dict):
        words = ("sentence", "reason", "behaviour_reason", "warnings")
        return {key: without_wording(value) for key, value in part.items() if key not in words}
    return list(map(without_wording, part)) if isinstance(part, list) else part


def test_a_direction_of_format_2s_sweep_opens():
    assert read_vector(V2 / "sweep/direction.safetensors").hash == Run(V2 / "sweep").record.vector.hash


def test_a_shared_copy_of_format_2_verifies_and_gives_its_runs_table(tmp_path):
    assert verify(V2 / "shared").fingerprint == "aaee880e1d34261b6c7408ae014d6af8"
    assert Run(V2 / "shared").results() == Run(V2 / "compare").results()
    page = write_report(Run(shutil.copytree(V2 / "shared", tmp_path / "copy")), show_illicit=True).read_text()
    assert page.count('"withheld":true') == 8 and "Labelled by Claude" in page
