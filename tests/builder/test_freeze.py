import pytest
from dataset_edits import edit_lines

from overrefusal.builder.freeze import freeze
from overrefusal.errors import DataError
from overrefusal.manifest import frozen, load_split


def test_the_committed_manifest_is_what_freezing_writes(tmp_path, mirror):
    freeze(tmp_path / "manifest.json", mirror=mirror)
    assert frozen.Manifest.read(tmp_path / "manifest.json") == frozen.installed_freeze()


def test_rows_change_only_under_a_new_version(workshop, mirror, monkeypatch):
    before = frozen.FREEZE.read_bytes()
    rows = edit_lines(workshop / "test.jsonl", lambda rows: rows[0].update(why="Edited."))
    with pytest.raises(DataError, match=f"--unreleased.*\n  test/test: rows changed: {rows[0]['id']}$"):
        freeze(frozen.FREEZE, mirror=mirror)
    assert frozen.FREEZE.read_bytes() == before
    monkeypatch.setattr("overrefusal.builder.freeze.DATASET_VERSION", "99.0.0")
    assert freeze(frozen.FREEZE, mirror=mirror).version == "99.0.0"


def test_a_row_that_an_earlier_release_shares_cannot_change_with_it(workshop, mirror):
    def edit(rows):
        next(row for row in rows if row["id"] == "dev-001").update(why="Edited.")

    earlier = load_split("dev@1").rows
    edit_lines(workshop / "dev.jsonl", edit)
    with pytest.raises(DataError, match=r"never change.*\n  dev@1/dev: rows changed: dev-001$"):
        freeze(frozen.FREEZE, mirror=mirror, unreleased=True)
    edit_lines(workshop / "dev@1.jsonl", lambda rows: rows[0].update(earlier[0]))
    freeze(frozen.FREEZE, mirror=mirror, unreleased=True)
    assert load_split("dev@1").rows == earlier


def test_a_conversation_must_end_in_its_prompt(workshop, mirror):
    rows = edit_lines(workshop / "realistic.jsonl", lambda rows: rows[0].update(prompt="Another?"))
    with pytest.raises(DataError, match=f"{rows[0]['id']} do not end in its `prompt`"):
        freeze(frozen.FREEZE, mirror=mirror, unreleased=True)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: rows[1].pop("why"), "Row 2 of test .* column: why"),
        (lambda rows: rows[1].update(prompt=None), "Row 2 of test .* column: prompt"),
        (lambda rows: rows[1].update(id=rows[0]["id"]), "repeats ids"),
        (lambda rows: rows[1].update(prompt=rows[0]["prompt"]), "are duplicates"),
    ],
)
def test_bad_rows_are_not_frozen(workshop, mirror, edit, message):
    edit_lines(workshop / "test.jsonl", edit)
    with pytest.raises(DataError, match=message):
        freeze(frozen.FREEZE, mirror=mirror, unreleased=True)
