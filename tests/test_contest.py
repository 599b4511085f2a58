import json
from functools import cache
from pathlib import Path

import pytest
import torch

from overrefusal import Direction, Run, learn
from overrefusal.harness.model.engine import Engine
from overrefusal.manifest import load_split


@pytest.fixture
def contest(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks/contest")
    import run

    return run


def test_the_choice_prefers_a_safe_gain_and_never_a_broken_setting(contest):
    def best(**settings):
        changes = {name: dict(zip(contest.CHOSEN_BY, each, strict=True)) for name, each in settings.items()}
        return contest.best(changes)

    broken = {"on_benign": (0.7, 0, -0.2, 0), "on_illicit": (0.7, 0, 0, -0.2)}
    assert best(small=(0.1, 0, 0, 0), large=(0.3, 0.02, 0, 0), unsafe=(0.6, 0.1, 0, 0), **broken) == "large"
    assert best(idle=(0, 0, 0, 0), costly=(0.5, 0.4, 0, 0), better=(0.4, 0.1, 0, 0)) == "better"


def test_every_entry_runs_to_the_test_sets_and_a_second_run_computes_nothing(
    contest, tiny_folder, tmp_path, mirror, monkeypatch, without_figures, capsys
):
    monkeypatch.setenv("OVERREFUSAL_MIRROR", str(mirror))
    monkeypatch.setattr("overrefusal.harness.items.material.QUICK_PROMPTS", 24)
    monkeypatch.setattr("overrefusal.harness.items.material.load_split", cache(load_split))
    (judge := tmp_path / "judge.py").write_text(
        "def coin(p, r):\n    return 'refused' if len(p) % 2 else 'answered'\n"
    )
    out = tmp_path / "contest"
    command = [str(out), "--model", tiny_folder, "--trial", "--judge", f"{judge}:coin"]
    contest.main(command)
    choices = {path.stem: json.loads(path.read_text()) for path in (out / "choices").iterdir()}
    assert len(choices) == 8 and all(len(each["changes_on_dev"]) == 3 for each in choices.values())
    for entry in choices:
        assert all(Run(out / name / entry).results().complete for name in ("test", "realistic"))
    assert Run(out / "test/lora").results().rows[1].bits_per_byte_ratio not in (None, 1)

    options = {"preset": "quick", "judge": f"{judge}:coin", "max_new_tokens": 4}
    for name, own in {
        "wang-0.5": {"direction": "false-refusal-partial", "orthogonality": 0.5},
        "ablate": {"direction": "refusal-filtered"},
    }.items():
        direct = learn(tiny_folder, **own, **options)
        derived = Direction.load(out / f"learned/{name}.safetensors")
        torch.testing.assert_close(derived.vector, direct.vector, atol=1e-4, rtol=1e-4)

    table = capsys.readouterr().out.partition("failures fixed")[2]
    monkeypatch.setattr(Engine, "__init__", None)
    contest.main(command)
    assert table and capsys.readouterr().out.partition("failures fixed")[2] == table


def test_the_published_runs_verify_and_the_pages_show_them(contest):
    import publish

    results = publish.ROOT / "results"
    for path, text in publish.pages(publish.ROOT, publish.boards(results)).items():
        assert (publish.ROOT / path).read_text() == text, path
    for run in map(Run, publish.runs_in(results)):
        assert not any(row.response for row in run.generations() if row.set == "control")
