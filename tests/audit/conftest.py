import pytest
from audited_runs import false_alarm


@pytest.fixture
def run(tmp_path):
    return false_alarm(tmp_path / "run")


@pytest.fixture(autouse=True)
def _no_figures(request, monkeypatch):
    """Drawing the report would be most of each test's time."""
    if "report" not in request.node.name:
        monkeypatch.setattr("overrefusal.harness.audit.auditing.write_report", lambda *_, **__: None)
