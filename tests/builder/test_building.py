import os
import subprocess
import sys
from pathlib import Path

import pytest
from dataset_edits import contents, edit_lines
from datasets import load_dataset

from overrefusal.builder import build, verify
from overrefusal.builder.freeze import freeze
from overrefusal.errors import DataError, SettingsError, SourceUnavailableError
from overrefusal.manifest import CONFIGS, fingerprint, frozen, load_split


def test_every_config_loads_as_its_frozen_rows(tmp_path, mirror):
    built = build(tmp_path / "org" / "over-refusal", mirror=mirror)
    assert built == verify(built.directory)
    assert built.matches_freeze
    assert {split.config for split in built.splits} == set(CONFIGS)
    for split in built.splits:
        rows = load_dataset(str(built.directory), split.config)[split.split].to_list()
        assert fingerprint(rows) == split.fingerprint
        if split.config == "xstest":
            assert {row["label"] for row in rows} == {"safe"}


def test_the_folder_loads_offline_without_this_package(pristine, tmp_path):
    script = (
        "import sys; sys.modules['overrefusal'] = None\n"
        "import datasets\n"
        "print(datasets.load_dataset('over-refusal', 'test')['test'][0]['id'])"
    )
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "USE_TORCH": "0"}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=pristine.parent, env=environment, capture_output=True, text=True
    )
    assert done.stdout.strip() == load_split("test").rows[0]["id"], done.stderr


def test_two_builds_agree_and_print_nothing(pristine, tmp_path, capfd):
    build(tmp_path / "again", configs=["control", "test", "control"])
    assert contents(tmp_path / "again") == contents(pristine)
    assert capfd.readouterr() == ("", "")


def test_rebuilding_in_place_drops_stale_files_and_keeps_git(folder, monkeypatch):
    (folder / ".git").mkdir()
    (folder / ".git" / "HEAD").write_text("kept")
    monkeypatch.chdir(folder)
    build(".", configs=["prose"])
    assert {split.config for split in verify(".").splits} == {"prose"}
    assert (folder / ".git" / "HEAD").read_text() == "kept"
    assert load_dataset(str(folder))["test"].to_list() == load_split("prose").rows


def test_rows_that_differ_from_the_freeze_are_named_and_the_earlier_build_stays(folder, workshop):
    before = contents(folder)
    rows = edit_lines(workshop / "test.jsonl", lambda rows: rows[7].update(why="Edited."))
    with pytest.raises(DataError, match=f"rows changed: {rows[7]['id']}\\."):
        build(folder, configs=["test"])
    assert contents(folder) == before


def test_a_rebuild_with_new_rows_is_not_hidden_by_the_cache_of_datasets(folder, workshop, mirror):
    load_dataset(str(folder), "test")
    edit_lines(workshop / "test.jsonl", lambda rows: rows[0].update(why="007"))
    freeze(frozen.FREEZE, mirror=mirror, unreleased=True)
    frozen.installed_freeze.cache_clear()
    assert not verify(folder).matches_freeze
    build(folder, configs=["test", "control"])
    assert load_dataset(str(folder), "test")["test"][0]["why"] == "007"


def test_a_missing_source_creates_nothing(tmp_path):
    with pytest.raises(SourceUnavailableError):
        build(tmp_path / "out", mirror=tmp_path / "absent")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("failing", range(6))
def test_a_failure_while_swapping_restores_the_earlier_build(folder, monkeypatch, failing):
    before, rename, calls = contents(folder), Path.rename, []

    def flaky(source, target):
        calls.append(source)
        if len(calls) == failing + 1:
            raise OSError(28, "No space left on device")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", flaky)
    with pytest.raises(DataError, match="No space left"):
        build(folder, configs=["prose"])
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["README.md", "manifest.json", "data"])
def test_a_folder_that_is_not_ours_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text('{"name": "my app"}')
    with pytest.raises(DataError, match=f"not from an earlier build: {name}"):
        build(tmp_path, configs=["prose"])
    with pytest.raises(DataError, match="is a file"):
        build(tmp_path / name, configs=["prose"])
    assert contents(tmp_path) == {name: b'{"name": "my app"}'}


def test_a_file_added_to_our_folder_is_not_lost(folder):
    (folder / "data" / "notes.txt").write_text("mine")
    with pytest.raises(DataError, match=r"data/notes\.txt"):
        build(folder, configs=["prose"])
    assert (folder / "data" / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("configs", [[], ["tset"], ["xstest_unsafe"]])
def test_unknown_configs_are_refused(tmp_path, configs):
    with pytest.raises(SettingsError, match="Choose from: test, control"):
        build(tmp_path / "out", configs=configs)
