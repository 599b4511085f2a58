import shutil
from pathlib import Path

import psutil
import pytest
from dataset_edits import contents
from datasets import load_dataset
from fake_hub import CUT
from huggingface_hub import DatasetCard

from overrefusal.builder import build, publish
from overrefusal.errors import DataError, PublishError, SettingsError
from overrefusal.manifest import load_split

NAME = "org/over-refusal"


def writes(hub):
    return [line for line in hub.requests if not line.startswith(("GET", "HEAD"))]


def test_one_commit_is_tagged_and_loads_from_the_hub(hub, folder, monkeypatch, tmp_path):
    done = publish(folder, NAME, tag="v1.0.0")
    repository = hub.dataset(NAME)
    assert len(repository.commits) == 2  # The Hub makes the first.
    assert repository.tags == {"v1.0.0": done.commit}
    assert {path: repository.files[path] for path in done.added} == contents(folder)
    assert not repository.private
    monkeypatch.chdir(tmp_path)
    assert load_dataset(NAME, "test")["test"].to_list() == load_split("test").rows
    assert load_dataset(NAME, "control", revision="v1.0.0")["test"].to_list() == load_split("control").rows


def test_publishing_again_unchanged_writes_nothing(hub, folder):
    first = publish(folder, NAME, tag="v1.0.0", private=True)
    hub.requests.clear()
    again = publish(folder, NAME, tag="v1.0.0")
    assert (again.commit, again.added, again.changed, again.removed) == (first.commit, (), (), ())
    assert writes(hub) == []
    assert hub.dataset(NAME).private


def test_a_removed_config_leaves_no_stale_file_and_one_default(hub, folder, monkeypatch, tmp_path):
    publish(folder, NAME)
    hub.put(NAME, {"CITATION.cff": b"the owner's"})
    build(folder, configs=["control", "prose"])
    plan = publish(folder, NAME, dry_run=True)
    done = publish(folder, NAME)
    assert (plan.added, plan.changed, plan.removed) == (done.added, done.changed, done.removed)
    assert {path.split("/")[1] for path in done.added} == {"prose"}
    assert {path.split("/")[1] for path in done.removed} == {"test"}
    files = hub.dataset(NAME).files
    assert files.keys() == {*contents(folder), ".gitattributes", "CITATION.cff"}
    configs = DatasetCard(files["README.md"].decode()).data["configs"]
    assert [config["config_name"] for config in configs if config.get("default")] == ["control"]
    monkeypatch.chdir(tmp_path)
    assert load_dataset(NAME)["test"].to_list() == load_split("control").rows
    assert load_dataset(NAME, "prose")["test"].to_list() == load_split("prose").rows


def test_version_1_is_built_over_and_published_over(hub, monkeypatch, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored/v1/dataset", tmp_path / "released")
    publish(folder, NAME, tag="v1.0.0")
    build(folder, configs=["test", "dev", "dev@1"])
    publish(folder, NAME, tag="v2.0.0")
    assert hub.dataset(NAME).files.keys() == {*contents(folder), ".gitattributes"}
    monkeypatch.chdir(tmp_path)
    assert load_dataset(NAME, "dev")["dev"].to_list() == load_split("dev").rows
    earlier = load_dataset(NAME, "dev", revision="v1.0.0")["dev"].to_list()
    assert load_dataset(NAME, "dev@1")["dev"].to_list() == earlier


def test_a_tag_is_never_moved(hub, folder):
    first = publish(folder, NAME, tag="v1.0.0")
    build(folder, configs=["prose"])
    with pytest.raises(PublishError, match="never moved"):
        publish(folder, NAME, tag="v1.0.0")
    assert hub.dataset(NAME).head == first.commit
    publish(folder, NAME)
    with pytest.raises(PublishError, match="never moved"):
        publish(folder, NAME, tag="v1.0.0", dry_run=True)
    assert hub.dataset(NAME).tags == {"v1.0.0": first.commit}


def test_only_a_dry_run_goes_without_a_token(hub, folder, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    plan = publish(folder, NAME, dry_run=True)
    assert (set(plan.added), plan.commit) == (set(contents(folder)), None)
    with pytest.raises(PublishError, match=r"No Hugging Face token.*HF_TOKEN"):
        publish(folder, NAME)
    assert writes(hub) == []


def test_a_wrong_token_is_explained(hub, folder, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(PublishError, match="did not accept the token"):
        publish(folder, NAME)
    assert hub.repositories == {}


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("step", "fault", "message"),
    [
        ("/preupload/", 403, "refused the write"),
        ("/commit/", 403, "refused the write"),
        ("/commit/", 429, "rate limiting"),
        ("PUT", 429, "rate limiting"),
        ("PUT", CUT, "was cut"),
        ("/commit/", CUT, "was cut"),
        ("/commit/", 500, "answered 500"),
    ],
)
def test_a_failed_upload_leaves_the_hub_as_it_was(hub, folder, exists, step, fault, message):
    head = hub.put(NAME, {"README.md": b"Coming soon"}) if exists else None
    hub.faults[step] = fault
    with pytest.raises(PublishError, match=message):
        publish(folder, NAME, tag="v1.0.0")
    repository = hub.dataset(NAME)
    assert (repository.head, repository.tags) == (head, {}) if exists else repository is None


def test_a_commit_made_meanwhile_is_not_overwritten(hub, folder):
    hub.faults["/commit/"] = lambda: hub.put(NAME, {"README.md": b"theirs"})
    with pytest.raises(PublishError, match="someone else changed"):
        publish(folder, NAME)
    assert hub.dataset(NAME).files["README.md"] == b"theirs"


def test_a_failed_tag_is_added_by_publishing_again(hub, folder):
    hub.faults["/tag/"] = 429
    with pytest.raises(PublishError, match="is in place, and no tag was added"):
        publish(folder, NAME, tag="v1.0.0")
    head = hub.dataset(NAME).head
    hub.faults.clear()
    publish(folder, NAME, tag="v1.0.0")
    assert hub.dataset(NAME).tags == {"v1.0.0": head}


def test_a_damaged_upload_is_not_tagged_though_a_local_folder_has_the_same_name(hub, folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    shutil.copytree(folder, NAME)
    hub.faults["/commit/"] = lambda: hub.uploads.update(dict.fromkeys(hub.uploads, b"damaged"))
    with pytest.raises(PublishError, match="copy is damaged"):
        publish(NAME, NAME, tag="v1.0.0")
    assert hub.dataset(NAME).tags == {}


@pytest.mark.parametrize("path", ["data/train.parquet", "manifest.json"])
def test_another_dataset_is_not_overwritten(hub, folder, path):
    hub.put(NAME, {path: b"{}"})
    with pytest.raises(PublishError, match=f"holds another dataset \\({path}"):
        publish(folder, NAME)
    assert writes(hub) == []


def test_private_data_does_not_go_to_a_public_repository(hub, folder):
    hub.put(NAME, {"README.md": b"Coming soon"})
    with pytest.raises(PublishError, match="is public"):
        publish(folder, NAME, private=True)
    assert writes(hub) == []


def test_bad_input_is_refused_before_any_request(hub, folder):
    for name, tag in [("over-refusal", None), ("a/b/c", None), (NAME, "v 1"), (NAME, ""), (NAME, "main")]:
        with pytest.raises(SettingsError):
            publish(folder, name, tag=tag)
    (folder / "secrets.env").touch()
    with pytest.raises(DataError, match=r"secrets\.env"):
        publish(folder, NAME)
    assert hub.requests == []


def test_no_file_is_deleted_while_mapped_or_open(hub, folder, monkeypatch):
    """Windows refuses that."""
    process, held, remove = psutil.Process(), {}, shutil.rmtree
    if not hasattr(process, "memory_maps"):
        pytest.skip("This system does not list mapped files.")

    def watched(path, **options):
        files = [*process.memory_maps(), *process.open_files()]
        held[path] = [file.path for file in files if file.path.startswith(str(path))]
        remove(path, **options)

    monkeypatch.setattr(shutil, "rmtree", watched)
    build(folder, configs=["control"])
    publish(folder, NAME)
    assert len(held) >= 3
    assert not any(held.values())
