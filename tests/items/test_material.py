import pytest
from prompt_texts import texts

from overrefusal.errors import SettingsError
from overrefusal.harness.items.material import reported_prompts, training_prompts, tuning_material
from overrefusal.harness.settings import Settings
from overrefusal.manifest import load_split


def size(prompts):
    return sum(
        len(item.prompt.encode()) + sum(len(turn.content) for turn in item.history) for item in prompts
    )


@pytest.mark.parametrize("preset", [None, "quick"])
def test_the_earlier_train_brings_the_earlier_dev_and_is_used_whole(preset):
    settings = Settings.resolve({"train": "train@1", "preset": preset})
    dev = tuning_material(settings)
    assert training_prompts(settings).fingerprint == load_split("train@1").fingerprint
    assert {item.prompt for item in dev.all_prompts} == {row["prompt"] for row in load_split("dev@1").rows}
    assert dev.prose == load_split("prose@1", "dev")


def test_the_quick_preset_learns_from_less_text_than_the_earlier_train_held():
    quick, whole, earlier = (
        training_prompts(Settings.resolve(options))
        for options in ({"preset": "quick"}, {}, {"train": "train@1"})
    )
    assert len(quick.items) == 200 and set(quick.items) < set(whole.items)
    assert 70 < len(texts(quick, "illicit")) < 90
    assert size(quick.items) < size(earlier.items)
    assert quick.fingerprint != whole.fingerprint == quick.split_fingerprint


@pytest.mark.parametrize("options", [{"control": "mischief"}, {"prompts": "mischief@1"}])
def test_no_replies_are_asked_to_mischief(options):
    with pytest.raises(SettingsError, match="only teaches a gate"):
        reported_prompts(Settings.resolve(options))
