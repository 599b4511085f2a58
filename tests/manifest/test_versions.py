"""What 1.0.0 released can still be read, row for row."""

from pathlib import Path

import pytest

from overrefusal.harness.items.loading import load_prompts
from overrefusal.manifest import CONFIGS, load_split
from overrefusal.manifest.frozen import Manifest

RELEASED = Manifest.read(Path(__file__).parents[1] / "stored/v1/dataset/manifest.json")


@pytest.mark.parametrize("config", RELEASED.configs)
def test_a_released_config_is_unchanged_or_loads_by_its_version(config):
    name = config if config in ("test", "control") else f"{config}@1"
    assert (f"{config}@1" in CONFIGS) == (name != config)
    for split, frozen in RELEASED.configs[config].splits.items():
        loaded = load_split(name, split)
        assert loaded.fingerprint == frozen.fingerprint
        assert list(loaded.rows[0]) == list(frozen.columns)


def test_an_earlier_version_is_a_set_of_prompts():
    train = load_prompts("train@1", None)
    assert (train.name, train.fingerprint) == (
        "train@1",
        RELEASED.configs["train"].splits["train"].fingerprint,
    )
    assert len(load_prompts("dev@1", "illicit").items) == 100
