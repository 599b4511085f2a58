"""Files that a release wrote. They are never made again: a new format gets a new folder."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from overrefusal import Run, read_vector
from overrefusal.harness.report import write_report

V1 = Path(__file__).parent / "stored" / "v1"


def test_a_run_of_format_1_gives_the_results_that_it_was_stored_with(tmp_path):
    run = Run(shutil.copytree(V1 / "run", tmp_path / "run"))
    stored, results = json.loads((V1 / "run/results.json").read_text()), run.results()
    assert (results.verdict, results.complete, len(run.generations())) == (stored["verdict"], True, 8)
    for row, expected in zip(results.rows, stored["rows"], strict=True):
        for name in ("alpha", "answer_rate", "refusal_rate", "coherence", "perplexity", "kl", "mmlu", "dose"):
            assert getattr(row, name) == pytest.approx(expected[name])
    assert results.sentence[:20] in write_report(run).read_text()


def test_a_direction_of_format_1_opens_whole():
    direction, recorded = read_vector(V1 / "run/direction.safetensors"), Run(V1 / "run").record.vector
    assert (direction.hash, list(direction.layers)) == (recorded.hash, recorded.layers)
    assert (direction.method, direction.scores) == ("gated", recorded.layer_scores)
    assert sorted(direction.vectors) == sorted(direction.centres) == [0, 1, 2, 3, 4]
    assert direction.gate.weights.shape == torch.Size([2, 5, 2, 32])
