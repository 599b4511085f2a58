import hashlib

import pytest
from fake_hub import CUT, FakeHub, allow_only_loopback
from huggingface_hub import constants

from overrefusal.errors import DataError, SourceUnavailableError
from overrefusal.manifest.fetching import fetch
from overrefusal.manifest.sources import SOURCES

FILES = {f"data/{number}.csv": b"row %d" % number for number in range(20)}


@pytest.fixture
def server(monkeypatch, tmp_path):
    allow_only_loopback(monkeypatch)
    monkeypatch.delenv("OVERREFUSAL_MIRROR", raising=False)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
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


@pytest.mark.parametrize("fault", [404, 503, CUT])
def test_an_unreachable_source_costs_one_request(server, source, fault):
    server.faults["GET"] = fault
    with pytest.raises(SourceUnavailableError, match=r"data/0\.csv.*--mirror"):
        fetch(source, list(FILES), None)
    assert len(server.requests) == 1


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
