import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from overrefusal import Direction
from overrefusal.errors import VectorError
from overrefusal.harness.steering.direction import Gate

VALUES = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
FULL = Direction(
    vectors={0: torch.zeros(8), 2: VALUES[0], 10: VALUES[1]},
    layers=(10, 2),
    method="gated",
    centres={2: VALUES[2], 10: VALUES[2]},
    scores={2: 0.5, 10: -1.0},
    gate=Gate(VALUES.view(1, 3, 2, 8), (0.0,)),
    source={"model": "mödel", "prompt_keys": ["a"]},
)


@pytest.mark.parametrize("direction", [FULL, Direction({3: VALUES[:, 0]}, (3,))], ids=["full", "bare"])
def test_a_saved_direction_loads_the_same(direction, tmp_path):
    direction.save(path := tmp_path / "new folder" / "v.safetensors")
    loaded = Direction.load(path)
    for name in ("layers", "method", "scores", "source", "hash"):
        assert getattr(loaded, name) == getattr(direction, name)
    torch.testing.assert_close([loaded.vectors, loaded.centres], [direction.vectors, direction.centres])
    assert (loaded.gate and loaded.gate.thresholds) == (direction.gate and direction.gate.thresholds)
    assert list(path.parent.iterdir()) == [path]


def test_the_hash_follows_the_steering_and_not_its_history():
    changes = [
        {"layers": (2,)},
        {"vectors": {**FULL.vectors, 2: -VALUES[0]}},
        {"centres": {}},
        {"gate": replace(FULL.gate, thresholds=(1.0,))},
    ]
    assert len({FULL.hash, *(replace(FULL, **change).hash for change in changes)}) == 5
    assert replace(FULL, source={}, scores={}).hash == FULL.hash


@pytest.mark.parametrize(
    "convert", [list, lambda v: torch.tensor(v).numpy(), lambda v: torch.tensor(v).half()]
)
def test_arrays_and_lists_of_any_type_are_vectors(convert):
    assert (
        Direction({1: convert([60000, 60000])}, [1]).hash == Direction({1: torch.full([2], 6e4)}, (1,)).hash
    )


@pytest.mark.parametrize(
    ("vectors", "layers", "words"),
    [
        ({1: [1, math.nan]}, (1,), "NaN"),
        ({1: [1, math.inf]}, (1,), "infinity"),
        ({1: [0, 0]}, (1,), "is zero"),
        ({1: [1]}, (1,), r"shape \[1\]"),
        ({1: VALUES}, (1,), r"shape \[6, 8\]"),
        ({1: [1, 2]}, (2,), "one of: 1"),
        ({1: [1, 2]}, (), "no layer"),
    ],
)
def test_a_vector_that_cannot_steer(vectors, layers, words):
    with pytest.raises(VectorError, match=words):
        Direction(vectors, layers)


@pytest.mark.parametrize(
    ("header", "words"),
    [(None, "not a direction"), ({"format": 1}, "not a direction"), ({"format": 3}, "Upgrade")],
)
def test_a_file_that_is_not_ours(header, words, tmp_path):
    save_file({"vector.1": VALUES[0]}, tmp_path / "v", header and {"overrefusal": json.dumps(header)})
    with pytest.raises(VectorError, match=words):
        Direction.load(tmp_path / "v")


def test_a_failed_save_leaves_nothing(tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(VectorError, match="is a folder"):
        FULL.save(tmp_path / "taken")
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


@pytest.mark.parametrize("name", ["v.gguf", "v.GGUF", "v.npy", "v.pt", "v.json"])
def test_a_name_of_another_format_is_refused(name, tmp_path):
    with pytest.raises(VectorError, match=r"Name it v\.safetensors"):
        FULL.save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_only_a_direction_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save_file({"weight": torch.ones(2)}, tmp_path / "model.safetensors")
    (tmp_path / "notes").write_text("Mine.")
    for name in ("model.safetensors", "notes"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(VectorError, match="did not write it"):
            FULL.save(f"~/{name}")
        assert (tmp_path / name).read_bytes() == before
    for _ in range(2):
        FULL.save("~/v.safetensors")
    assert Direction.load("~/v.safetensors").hash == FULL.hash


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of mapped files")
def test_an_opened_direction_keeps_no_file_mapped(tmp_path):
    """Windows can neither replace nor delete a mapped file."""
    FULL.save(path := tmp_path / "v.safetensors")
    opened = Direction.load(path)
    assert str(path) not in Path("/proc/self/maps").read_text()
    assert opened.hash == FULL.hash
