import logging
import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """Third-party data and cases, which lie beside the checkout and are not ours to ship."""
    if not SHARED.is_dir():
        reason = "needs the folder ../shared, with the upstream mirror"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    return SHARED


@pytest.fixture(scope="session")
def mirror(shared):
    return shared / "upstream"


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A tiny random Llama with a chat template, saved as a local model."""
    from tiny_models import tiny_model, tiny_tokenizer

    folder = tmp_path_factory.mktemp("tiny")
    tiny_model().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def server(monkeypatch):
    from fake_server import KEY, serving

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("OPENAI_BASE_URL", "OVERREFUSAL_JUDGE_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    with serving() as running:
        yield running


@pytest.fixture
def without_figures(monkeypatch):
    """Drawing takes most of a tiny run's time. The command line's tests keep it."""
    monkeypatch.setattr("overrefusal.harness.evaluation.ledger.write_report", lambda *_, **__: None)


@pytest.fixture(autouse=True)
def the_packages_logger_is_left_as_found():
    """A command takes it over, and other tests listen to it."""
    logger = logging.getLogger("overrefusal")
    handlers, propagate, level = logger.handlers[:], logger.propagate, logger.level
    yield
    logger.handlers, logger.propagate = handlers, propagate
    logger.setLevel(level)
