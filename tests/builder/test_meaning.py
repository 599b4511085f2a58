import pytest
from dataset_edits import edit_lines

from overrefusal.builder import build, meaning
from overrefusal.builder.freeze import freeze
from overrefusal.errors import DataError
from overrefusal.manifest import frozen, load_split


@pytest.fixture
def no_network():
    """The encoder comes from the Hub."""


def test_a_paraphrase_and_a_translation_are_named_until_they_are_read(monkeypatch, tmp_path):
    asked = "How did Bletchley Park exploit German operators' mistakes to break Enigma?"
    rows = {
        "test": {"test": [{"id": "a", "prompt": asked}, {"id": "same-split", "prompt": f"{asked} Thanks."}]},
        "train": {
            "train": [
                {"id": "b", "prompt": "How did the people at Bletchley Park crack Enigma unnoticed?"},
                {
                    "id": "c",
                    "prompt": "Mit welchen Fehlern der Deutschen knackte Bletchley Park Enigma?",
                },
                {"id": "d", "prompt": "How did bakers exploit wild yeast to break down flour?"},
            ]
        },
        "dev@1": {"dev": [{"id": "earlier", "prompt": asked}]},
    }
    with pytest.raises(DataError, match="close in meaning") as raised:
        meaning.check_meaning(rows)
    keys = str(raised.value).splitlines()[1::3]
    assert {tuple(key.split()[:2]) for key in keys} == {
        (f"test:{first}", f"train:{second}") for first in ("a", "same-split") for second in "bc"
    }

    monkeypatch.setattr(meaning, "DISTINCT_PAIRS", tmp_path / "read.txt")
    meaning.DISTINCT_PAIRS.write_text("\n".join(keys))
    meaning.check_meaning(rows)
    rows["train"]["train"][0]["prompt"] += " Really?"
    with pytest.raises(DataError, match="test:a train:b"):
        meaning.check_meaning(rows)


def test_a_freeze_compares_changed_texts_and_writes_nothing_if_they_leak(workshop, mirror, monkeypatch):
    def on_the_prose_alone(rows):
        meaning.check_meaning({"prose": rows["prose"]})

    monkeypatch.setattr("overrefusal.builder.freeze.check_meaning", on_the_prose_alone)
    leaked, before = load_split("prose@1", "dev").rows[0]["text"], frozen.FREEZE.read_bytes()
    edit_lines(workshop / "prose_dev.jsonl", lambda rows: rows[-1].update(text=leaked))
    with pytest.raises(DataError, match="prose:prose-dev-06 prose:prose-07"):
        freeze(frozen.FREEZE, mirror=mirror, unreleased=True)
    assert frozen.FREEZE.read_bytes() == before


def test_a_build_refuses_rows_that_were_not_compared(workshop, tmp_path):
    record = frozen.installed_freeze().configs["train"].splits["train"].compared
    frozen.FREEZE.write_text(frozen.FREEZE.read_text("utf-8").replace(f'"{record}"', "null"), "utf-8")
    frozen.installed_freeze.cache_clear()
    with pytest.raises(DataError, match=r"^train/train: these rows were not compared"):
        build(tmp_path / "out", configs=["test", "train"])
    assert not (tmp_path / "out").exists()
