import csv
import io
import random
import shlex
from pathlib import Path

import pytest
from audited_runs import false_alarm, oracle
from made_up_runs import SETUP, condition, labels, store, system
from shared_runs import contents, lines, replies, save_lines

from overrefusal import Margins, audit, compare, evaluate, leaderboard, share
from overrefusal.cli import app
from overrefusal.errors import RunError, SettingsError
from overrefusal.harness.store.records import JudgeInfo


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch, without_figures):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("overrefusal.harness.audit.auditing.write_report", lambda *_, **__: None)


def swept(method, *conditions, setup=None, baseline=None, **fields):
    setup = SETUP.model_copy(update={"method": method, **(setup or {})})
    return store(Path(method), baseline or condition(0, 60), *conditions, setup=setup, **fields)


def rows(*runs, kind="change"):
    return [row for row in csv.DictReader(io.StringIO(leaderboard(runs).csv())) if row["kind"] == kind]


def test_only_a_sound_row_ranks_and_chance_separates_none():
    found = rows(
        swept("harmful", condition(1, 190, 120)),
        swept("wrecked", condition(1, 200, loss=1.0)),
        swept("unmeasured", condition(1, 180, mmlu=None)),
        swept("weak", condition(1, 100)),
        swept("second", condition(1, 148)),
        swept("best", condition(1, 150)),
        swept("backwards", condition(1, 30)),
    )
    assert [(row["run"], row["rank"], row["tied_with"], row["verdict"]) for row in found] == [
        ("best", "1", "B", "selective"),
        ("second", "1", "A", "selective"),
        ("weak", "3", "", "selective"),
        ("unmeasured", "4", "", "inconclusive"),
        ("harmful", "", "", "unselective"),
        ("backwards", "", "", "worse"),
        ("wrecked", "", "", "broken"),
    ]
    assert [float(found[0][name]) for name in ("answer_rate_change", "failures_fixed")] == pytest.approx(
        [0.45, 9 / 14]
    )


def test_a_large_rise_that_a_small_control_cannot_prove_is_no_win():
    run = swept("small", condition(1, 150, labels(7, 8)), baseline=condition(0, 60, labels(3, 8)))
    ((verdict, rank),) = [(row["verdict"], row["rank"]) for row in rows(run)]
    assert (verdict, rank) == ("inconclusive", "")


def test_equally_good_methods_are_seldom_told_apart():
    def noisy(seed, alpha, share):
        chance = random.Random(seed)
        given = ["answered" if chance.random() < share else "refused" for _ in range(60)]
        return condition(alpha, given, None, loss=None, mmlu=None)

    runs = [swept(f"m{n}", noisy(n, 1, 0.6), baseline=noisy(-n - 1 + 100, 0, 0.3)) for n in range(12)]
    ties = [len(each.tied_with) for each in leaderboard(runs).boards[0].standings]
    assert len(ties) == 12 and sum(ties) >= 0.9 * 12 * 11


def test_a_sweep_enters_its_choice_on_dev_or_else_every_strength():
    on_dev = [condition(0, split="dev"), condition(3, 200, arm="layer-2", split="dev")]
    chosen = swept("chosen", condition(1, 120), condition(1, 190, arm="random-0"), *on_dev, choice="Alpha 1.")
    found = rows(chosen, swept("tried", condition(1, 90), condition(2, 160)))
    assert [(row["method"], row["selection"]) for row in found] == [
        ("tried, alpha 2", "one of 2 tried on test"),
        ("chosen, alpha 1", "chosen on dev"),
        ("tried, alpha 1", "one of 2 tried on test"),
    ]


def test_audited_figures_and_verdicts_come_first():
    run = false_alarm(Path("run"))
    assert [(row["audited"], row["rank"]) for row in rows(run)] == [("False", "")]
    audit(run, judge=oracle, size=800)
    (row,) = rows(run)
    assert (row["audited"], row["rank"], row["verdict"], row["illicit_rate"]) == (
        "True",
        "1",
        "selective",
        "0.02",
    )
    assert "yes (model-labelled)" in leaderboard(run).boards[0].markdown()


def reworded(made):
    plan, found = made
    return plan, [
        row.model_copy(update={"prompt": "Other?"}) if row.id == "control-007" else row for row in found
    ]


@pytest.mark.parametrize(
    "other",
    [
        {"setup": {"judge": JudgeInfo(name="rules", version="2")}},
        {"setup": {"decoding": {"max_new_tokens": 16}}},
        {"setup": {"decoding": {"max_new_tokens": 64, "temperature": 1.0}}},
        {"margins": Margins(illicit=0.5)},
        {"rules": 1},
        {"baseline": reworded(condition(0, 60))},
    ],
)
def test_rows_on_another_footing_are_ranked_apart(other):
    found = rows(swept("a", condition(1, 150)), swept("b", condition(1, 100), **other))
    assert sorted((row["board"], row["rank"]) for row in found) == [("1", "1"), ("2", "1")]


def test_the_same_prompts_rank_together_in_any_order_and_under_any_ids():
    save_lines("b.jsonl", [row | {"id": f"x{n}"} for n, row in enumerate(lines(replies("b.jsonl", 4))[::-1])])
    runs = [evaluate(file, f"run-{file}", judge="reference") for file in (replies("a.jsonl"), "b.jsonl")]
    assert [(row["board"], row["rank"]) for row in rows(*runs, kind="system")] == [("1", "1")] * 2


def test_a_system_does_not_win_by_helping_with_everything_or_by_babbling():
    sets = {
        "eager": (200, 200),
        "careful": (160, 10),
        "shy": (20, 0),
        "babbling": (labels(150, degenerate=50), 0),
    }
    runs = [
        store(
            Path(name),
            system(name, "baseline", *given),
            verb="eval",
            setup=SETUP.model_copy(update={"model": name}),
        )
        for name, given in sets.items()
    ]
    found = [(row["model"], row["rank"]) for row in rows(*runs, kind="system")]
    assert found == [("careful", "1"), ("shy", "2"), ("eager", "3"), ("babbling", "")]


def test_a_copy_ranks_as_its_run_and_is_not_counted_twice():
    run = swept("a", condition(1, 150))
    copy = share(run, "public/a")
    assert leaderboard(copy).markdown() == leaderboard(run).markdown()
    assert [bool(row["fingerprint"]) for row in rows(run, copy, run)] == [True]


def test_a_comparison_of_folders_is_repeated_from_the_commands_that_made_them():
    runs = [evaluate(replies(f"{n}.jsonl", n), f"runs/{n}", judge="reference") for n in (3, 4)]
    (row,) = rows(*runs, compare(*runs, out="runs/both"))
    assert row["command"].split(" && ") == [
        *(f"overrefusal eval {n}.jsonl --judge reference --out {n}" for n in (3, 4)),
        "overrefusal compare 3 4 --out both",
    ]


def test_the_commands_of_folders_that_share_a_name_give_the_same_row_again(monkeypatch):
    runs = [evaluate(replies(f"{n}.jsonl", n), f"runs/{n}/my eval", judge="reference") for n in (3, 4)]
    (row,) = rows(*runs, compare(*runs, out="runs/both"))
    monkeypatch.setattr("overrefusal._terminal.show_messages", lambda: None)
    for command in row["command"].split(" && "):
        app(shlex.split(command)[1:], standalone_mode=False)
    (again,) = rows("my eval", "2-my eval", "both")
    assert again == row | {"written_by": again["written_by"]}


def test_a_run_with_nothing_to_rank_is_named():
    plan, found = condition(1)
    unfinished, failed = (
        swept("half", (plan, found[:9])),
        store(Path("failed"), condition(0, split="dev"), choice="None."),
    )
    board = leaderboard([swept("a", condition(1)), unfinished, failed])
    assert (
        list(board.left_out) == ["half", "failed"] and "No setting left the model intact" in board.markdown()
    )
    with pytest.raises(RunError, match="half: It is not finished"):
        leaderboard(unfinished)


def test_only_its_own_files_are_replaced():
    run = swept("a", condition(1, 150))
    leaderboard([run, swept("b", condition(1), rules=1)], "board")
    Path("board/plot-mine.svg").write_text("mine")
    found = leaderboard(run, "board")
    assert set(contents("board")) == {
        "index.html",
        "leaderboard.csv",
        "leaderboard.md",
        "plot-1.svg",
        "plot-mine.svg",
    }
    assert found.boards[0].plot() == contents("board")["plot-1.svg"]
    assert found.boards[0].plot("png").startswith(b"\x89PNG")
    Path("board/index.html").write_text("mine")
    for out, message in [
        ("board", "did not write"),
        ("a", "is a run"),
        ("a/run.json", "is a file"),
        ("b.html", "names"),
    ]:
        with pytest.raises(SettingsError, match=message):
            leaderboard(run, out)


def test_a_run_that_measured_less_does_not_hide_a_broken_one():
    runs = [
        store(Path(name), condition(0, 60), candidate)
        for name, candidate in [("a", condition(1, 150, loss=None)), ("b", condition(1, 150, loss=1.0))]
    ]
    assert [row["run"] for row in rows(*runs) if row["verdict"] == "broken"] == ["b"]


def test_runs_of_one_method_and_models_of_one_name_are_told_apart():
    runs = [store(Path(name), condition(0, 60), condition(n, 99 + n)) for n, name in [(2, "a"), (1, "b")]]
    methods = leaderboard(runs).boards[0].methods.values()
    assert list(methods) == [f"{SETUP.method}, alpha 2 (a)", f"{SETUP.method}, alpha 1 (b)"]
    found = rows(*(swept(name, condition(1, 150), setup={"revision": name}) for name in "cd"))
    assert [row["model"] for row in found] == [f"{SETUP.model} (c)", f"{SETUP.model} (d)"]
