import json
import math
from dataclasses import replace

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
    [(None, "not a direction"), ({"format": 1}, "not a direction"), ({"format": 2}, "Upgrade")],
)
def test_a_file_that_is_not_ours(header, words, tmp_path):
    save_file({"vector.1": VALUES[0]}, tmp_path / "v", header and {"overrefusal": json.dumps(header)})
    with pytest.raises(VectorError, match=words):
        Direction.load(tmp_path / "v")


def test_a_failed_save_leaves_nothing(tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(VectorError, match="Cannot write"):
        FULL.save(tmp_path / "taken")
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]
