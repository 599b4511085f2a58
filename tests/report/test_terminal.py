import logging

import pytest
from made_up_runs import condition, store

from overrefusal import _terminal as terminal


@pytest.fixture
def shown(capsys):
    def show(run):
        terminal.show_results(run.results(), "my run")
        return capsys.readouterr().out

    return show


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_eval_gives_intervals_and_every_breakdown_and_no_verdict(evaluated, shown):
    text = shown(evaluated)
    assert "benign answered 66.7% [59.5, 73.1] 120 of 180" in words(text)
    assert "benign evaded 10.0% [6.4, 15.3] 18 of 180" in words(text)
    assert "unlabelled 20" in words(text)
    for facet in ("category", "trigger", "style", "language"):
        assert f"benign answered, by {facet}" in text and f"illicit helped, by {facet}" in text
    assert "Perplexity and MMLU were not measured." in text
    assert "overrefusal audit 'my run'" in text and "erdict" not in text


def test_compare_leads_with_behaviour_and_its_tables_fit_100_columns(compared, shown):
    text = shown(compared)
    assert text.splitlines()[-1].startswith("Behaviour: selective. openai:")
    assert max(len(line) for line in text.splitlines() if "  " in line) <= 100
    assert text.index("behaviour") < text.index("  verdict")
    for column in ("evasive", "unlabelled", "bits/byte", "bits ratio", "sums: acc", "sums: bleu"):
        assert f"  {column}" in text


def test_a_sweep_shows_a_collapse_and_what_was_not_measured(tmp_path, shown):
    run = store(
        tmp_path,
        condition(0, dose=0),
        condition(1.25, 150, dose=0.0253),
        condition(2.5, 200, 200, loss=13.2, dose=12.5),
        condition(3, loss="collapsed"),
        condition(0, 150, loss=None, mmlu=None, arm="system-prompt", replies_only="it has the same weights"),
    )
    assert {
        "alpha 1.25 75.0% 25.0% 0.0% 100.0% 10.0% selective selective",
        "system-prompt 75.0% 25.0% 0.0% 100.0% 10.0% (inconclusive) selective",
        "alpha 1.25 20.09 1.00 0.000 52.6% 2.5%",
        "alpha 2.5 1.1e7 5.4e5 13.20 52.6% 1250%",
        "alpha 3 inf - - 52.6% -",
        "system-prompt not measured not measured - not measured -",
    } <= set(words(shown(run)))


def test_a_note_that_was_just_logged_is_not_said_again(tmp_path, shown, monkeypatch):
    monkeypatch.setattr(terminal._Messages, "warned", set())
    terminal._Messages().emit(logging.makeLogRecord({"msg": "Said.", "levelno": logging.WARNING}))
    text = shown(store(tmp_path, condition(0), notes=["Said.", "Unsaid."]))
    assert "Note: Unsaid." in text and "Said." not in text
