import pytest


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch, without_figures):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("overrefusal.harness.audit.auditing.write_report", lambda *_, **__: None)
