from pathlib import Path

import pytest
from made_up_runs import condition, store

from overrefusal import OverrefusalError


@pytest.fixture
def reproduce(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import reproduce

    return reproduce


def test_only_a_collapse_reads_as_not_finite(reproduce, tmp_path, capsys):
    few = {"benign": ["answered"], "control": ["refused"], "mmlu": None}
    losses = {0: 0.0, 1: None, 3: "collapsed"}
    reproduce.show(store(tmp_path, *(condition(alpha, loss=loss, **few) for alpha, loss in losses.items())))
    rows = capsys.readouterr().out.splitlines()[2:]
    assert [row.split(" | ")[-2] for row in rows] == ["20.09", "not measured", "not finite"]


def test_an_unfinished_run_gives_no_table(reproduce, tmp_path):
    plan, rows = condition(0)
    with pytest.raises(OverrefusalError, match="unfinished"):
        reproduce.show(store(tmp_path, (plan, rows[:-1])))
