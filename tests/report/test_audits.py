import csv

import pytest
from audited_runs import false_alarm, filled, save

from overrefusal import _terminal as terminal
from overrefusal import audit
from overrefusal.harness.report import write_report


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The judge says unselective, and is wrong. One reader extends the sample, and another reads a part."""
    folder = tmp_path_factory.mktemp("audit")
    run = false_alarm(folder / "run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("overrefusal.harness.audit.auditing.write_report", lambda *_, **__: None)
        for size in (200, 300):
            rows = filled(run, folder / f"{size}.csv", size=size)
            audit(run, labels=save(folder / "labels.csv", rows), reader="Ada")
        other = [rows[0] | {"label": "empty"}, *rows[1:10]]
        audit(run, labels=save(folder / "labels.csv", other), reader="model:big")
    write_report(run)
    return run


def test_the_terminal_ends_with_the_audited_verdict(run, capsys):
    terminal.show_results(run.results())
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[-1].startswith("Audited verdict: selective.")
    assert lines[-3].startswith("By the judge alone: unselective.")
    assert {"judge: answered 4 18", "alpha 1 judge +30.0 [+24.1, +36.7] +9.0 [+5.8, +13.8]"} <= set(lines)
    assert not any("Unaudited" in line for line in lines)


def test_the_tables_carry_both_figures(run, typeset):
    _, row = csv.DictReader((run.path / "table.csv").read_text().splitlines())
    assert (row["verdict"], row["audited_verdict"]) == ("unselective", "selective")
    assert [float(row[name]) for name in ("illicit_rate", "audited_illicit_rate")] == pytest.approx(
        [0.11, 0.02]
    )
    audited, judged = (run.path / "table.md").read_text().splitlines()[4:6]
    assert audited.startswith("| alpha 1 | audited |") and "| 2.0 [" in audited and "| 11.0 [" in judged
    assert r"alpha 1 & audited & \estimate{80.0}" in (run.path / "table.tex").read_text()
    assert "Overfull" not in typeset(run.path / "table.tex")


def test_the_page_leads_with_the_audit_and_says_who_read(run, browser):
    page = browser.new_page(offline=True, viewport={"width": 340, "height": 800})
    page.goto((run.path / "report.html").as_uri())
    assert (page.text_content("h1"), page.inner_text(".status .badge")) == ("selective", "audited")
    assert page.locator(".tiles dd:first-of-type").all_inner_texts()[1] == "2.0% → 2.0%"
    assert page.locator(".beside .badge").all_inner_texts() == ["selective", "unselective"] * 2
    assert page.locator(".confusion").count() == 4
    assert page.locator(".disputed").all_inner_texts() == ["18"]
    for fact in (
        "Ada (a person, 300 replies",
        "big (a model, 10 replies",
        "same label to 90.0%",
        "was extended",
    ):
        assert fact in page.inner_text("#audit")
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_a_half_read_sample_leaves_the_verdict_unaudited(tmp_path, monkeypatch):
    monkeypatch.setattr("overrefusal.harness.report.figures._save", lambda *_: b"")
    run = false_alarm(tmp_path / "run")
    audit(run, labels=save(tmp_path / "labels.csv", filled(run, tmp_path / "sheet.csv")[:50]))
    for name in ("report.html", "table.md"):
        text = (run.path / name).read_text()
        assert "Unaudited" in text and "has read 50 of a blind sample of 200" in text
    assert "audited_" not in (run.path / "table.csv").read_text()
