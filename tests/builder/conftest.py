import shutil

import datasets
import pytest
from fake_hub import FakeHub, allow_only_loopback

from overrefusal.builder import build
from overrefusal.manifest import frozen, readers


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    allow_only_loopback(monkeypatch)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture(scope="session")
def pristine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built") / "over-refusal"
    with pytest.MonkeyPatch.context() as monkeypatch:
        allow_only_loopback(monkeypatch)
        build(folder, configs=["test", "control"])
    return folder


@pytest.fixture
def folder(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "over-refusal")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with FakeHub() as hub:
        hub.connect(monkeypatch, tmp_path / "home")
        # The client's own retries wait for 23 seconds.
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
        yield hub


@pytest.fixture
def workshop(monkeypatch, tmp_path):
    """Copies of the project's rows and of the freeze, in use in their place and free to edit."""
    rows = shutil.copytree(readers.OWN_ROWS, tmp_path / "workshop")
    monkeypatch.setattr(readers, "OWN_ROWS", rows)
    monkeypatch.setattr(frozen, "FREEZE", shutil.copy(frozen.FREEZE, rows / "manifest.json"))
    frozen.installed_freeze.cache_clear()
    yield rows
    frozen.installed_freeze.cache_clear()
