import hashlib
import io
import tarfile

import pytest
from fake_hub import CUT, FakeHub, allow_only_loopback
from huggingface_hub import constants

from overrefusal.errors import DataError, SourceUnavailableError
from overrefusal.manifest import fetching
from overrefusal.manifest.fetching import fetch
from overrefusal.manifest.sources import SOURCES

FILES = {f"data/{number}.csv": b"row %d" % number for number in range(20)}


@pytest.fixture
def server(monkeypatch, tmp_path):
    allow_only_loopback(monkeypatch)
    monkeypatch.delenv("OVERREFUSAL_MIRROR", raising=False)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(fetching, "_FIRST_WAIT_SECONDS", 0)
    with FakeHub() as server:
        server.put("owner/name", FILES)
        yield server


@pytest.fixture
def source(server):
    pins = {path: hashlib.sha256(content).hexdigest() for path, content in FILES.items()}
    address = f"{server.url}/datasets/owner/name/resolve/main/"
    return SOURCES["mmlu"].model_copy(update={"repository": "owner/name", "address": address, "files": pins})


def test_files_are_fetched_once_and_again_only_if_damaged(server, source, tmp_path):
    assert fetch(source, list(FILES), None) == list(FILES.values())
    server.requests.clear()
    (tmp_path / "cache" / "overrefusal" / source.files["data/3.csv"]).write_bytes(b"cut sh")
    assert fetch(source, list(FILES), None) == list(FILES.values())
    assert [line.rsplit("/")[-1] for line in server.requests] == ["3.csv"]


@pytest.mark.parametrize(("fault", "tries"), [(404, 1), (503, 4), (CUT, 4)])
def test_an_unreachable_source_is_found_out_on_one_file(server, source, fault, tries):
    server.faults["GET"] = fault
    with pytest.raises(SourceUnavailableError, match=r"data/0\.csv.*--mirror"):
        fetch(source, list(FILES), None)
    assert [line.rsplit("/")[-1] for line in server.requests] == ["0.csv"] * tries


@pytest.mark.parametrize("fault", [CUT, 429])
@pytest.mark.parametrize("number", [0, 7])
def test_a_passing_fault_fails_nothing(server, source, fault, number):
    def fail_twice():
        tries = sum(line.endswith(f"/{number}.csv") for line in server.requests)
        server.faults[f"/{number}.csv"] = fault if tries < 2 else lambda: None

    server.faults = {f"GET.*/{number}.csv": fail_twice, f"/{number}.csv": fault}
    assert fetch(source, list(FILES), None) == list(FILES.values())
    assert len(server.requests) == len(FILES) + 2


@pytest.mark.parametrize("state", ["whole", "absent", "cut short", "changed"])
def test_many_files_come_in_one_archive_or_else_singly(server, source, monkeypatch, state):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for path, content in {"README": b"", **FILES}.items():
            member = tarfile.TarInfo(f"name-commit/{path}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content.upper() if state == "changed" else content))
    if state != "absent":
        server.put("owner/name", {"all.tar.gz": packed.getvalue()[: 150 if state == "cut short" else None]})
    monkeypatch.setattr(fetching, "_GITHUB_FILES", server.url)
    monkeypatch.setattr(fetching, "_GITHUB_ARCHIVE", source.address + "all.tar.gz")
    paths = list(FILES)
    assert fetch(source, paths[:10], None) + fetch(source, paths[10:], None) == list(FILES.values())
    assert (len(server.requests) == 2) == (state == "whole")


def test_offline_mode_uses_the_cache_alone(server, source, monkeypatch):
    fetch(source, ["data/0.csv"], None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SourceUnavailableError, match=r"data/1\.csv.*HF_HUB_OFFLINE"):
        fetch(source, ["data/0.csv", "data/1.csv"], None)
    assert len(server.requests) == 1


def test_a_wrong_download_is_refused_and_not_cached(server, source, tmp_path):
    server.put("owner/name", {"data/0.csv": b"other"})
    with pytest.raises(DataError, match=r"data/0\.csv.*SHA-256.*--mirror") as raised:
        fetch(source, ["data/0.csv"], None)
    assert not isinstance(raised.value, SourceUnavailableError)
    assert not (tmp_path / "cache").exists()


def test_a_mirror_is_checked_and_replaces_the_network(server, source, tmp_path, monkeypatch):
    folder = tmp_path / "owner" / "name" / "data"
    folder.mkdir(parents=True)
    (folder / "0.csv").write_bytes(b"row 0")
    (folder / "1.csv").write_bytes(b"other")
    monkeypatch.setenv("OVERREFUSAL_MIRROR", str(tmp_path))
    assert fetch(source, ["data/0.csv"], None) == [b"row 0"]
    with pytest.raises(DataError, match=r"1\.csv.*SHA-256.*--mirror"):
        fetch(source, ["data/1.csv"], None)
    with pytest.raises(SourceUnavailableError, match=r"elsewhere.*0\.csv.*--mirror"):
        fetch(source, ["data/0.csv"], tmp_path / "elsewhere")
    assert server.requests == []
