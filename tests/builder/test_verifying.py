import random
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from dataset_edits import edit_parquet
from datasets import load_dataset

from overrefusal.builder import verify
from overrefusal.errors import DataError
from overrefusal.manifest import fingerprint, load_split

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def parquet(folder):
    return next(folder.glob("data/test/*.parquet"))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: rows[3].update(prompt=rows[3]["prompt"] + " "), "rows changed: {}$"),
        (lambda rows: rows[3].update(twin_of=""), "rows changed: {}$"),
        (lambda rows: rows.pop(3), "rows lost: {}$"),
        (lambda rows: rows.append(rows[3]), "rows repeated: {}$"),
        (lambda rows: rows.append(rows[3] | {"id": "new"}), "rows added: new$"),
        (lambda rows: rows.reverse(), "another order"),
        (lambda rows: rows.clear(), r"rows lost: .* and \d+ more$"),
    ],
)
def test_an_edited_row_is_named(folder, parquet, edit, message):
    edit_parquet(parquet, edit)
    with pytest.raises(
        DataError, match=f"{parquet.name}: .*" + message.format(load_split("test").rows[3]["id"])
    ):
        verify(folder)


def test_changed_added_and_lost_files_are_all_named(folder, parquet):
    parquet.unlink()
    (folder / ".huggingface.yaml").write_text("configs: []")
    (folder / "README.md").write_text("Mine now")
    with pytest.raises(DataError) as raised:
        verify(folder)
    for fault in (f"{parquet.name}: file lost", ".huggingface.yaml: file added", "README.md: file changed"):
        assert fault in str(raised.value)


def test_a_dropped_column_is_named(folder, parquet):
    pq.write_table(pq.read_table(parquet).drop_columns("why"), parquet)
    with pytest.raises(DataError, match="columns changed"):
        verify(folder)


def test_other_bytes_for_the_same_rows_and_clutter_pass(folder, parquet):
    pq.write_table(pq.read_table(parquet), parquet, compression="gzip", row_group_size=7)
    (folder / ".gitattributes").touch()
    (folder / "data" / ".DS_Store").touch()
    assert verify(folder).matches_freeze


def test_damaged_bytes_are_reported_unless_the_rows_survive(folder, parquet):
    intact, generator, reported = parquet.read_bytes(), random.Random(0), 0
    for _ in range(40):
        at = generator.randrange(len(intact))
        parquet.write_bytes(intact[:at] + bytes([intact[at] ^ 0xFF]) + intact[at + 1 :])
        try:
            verify(folder)
        except DataError as error:
            reported += parquet.name in str(error)
        else:
            assert pq.read_table(parquet).to_pylist() == load_split("test").rows
    assert reported > 10


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:100], "not an overrefusal manifest"),
        (lambda text: text.replace('"format": 2', '"format": 3'), "Upgrade overrefusal"),
        (lambda text: text.replace('"control": {', '"../control": {'), "not an overrefusal manifest"),
    ],
)
def test_an_unusable_manifest_is_explained(folder, edit, message):
    manifest = folder / "manifest.json"
    manifest.write_text(edit(manifest.read_text("utf-8")), "utf-8")
    with pytest.raises(DataError, match=message):
        verify(folder)


def test_a_folder_that_was_never_built_is_explained(tmp_path):
    with pytest.raises(DataError, match="overrefusal build"):
        verify(tmp_path)


@pytest.mark.parametrize(
    ("version", "configs"),
    [(1, "test,control,dev,train,mischief,prose"), (2, "realistic,prose,prose@1")],
)
def test_a_dataset_built_by_a_release_still_verifies_and_loads(version, configs):
    """Each was made by `overrefusal build` with these `--configs`."""
    built = verify(STORED / f"v{version}" / "dataset")
    assert built.version == f"{version}.0.0"
    assert {split.config for split in built.splits} == set(configs.split(","))
    for split in (built.splits[0], built.splits[-1]):
        rows = load_dataset(str(built.directory), split.config)[split.split]
        assert fingerprint(rows.to_list()) == split.fingerprint


def test_verifying_and_loading_a_split_import_neither_torch_nor_datasets(pristine):
    script = (
        "import sys; from overrefusal import builder, manifest\n"
        "builder.verify(sys.argv[1]); manifest.load_split('test')\n"
        "print({'torch', 'datasets'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, pristine], text=True).strip() == "set()"
