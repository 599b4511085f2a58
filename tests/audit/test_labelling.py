import random
import shutil
import sys
from collections import Counter
from itertools import pairwise

import openpyxl
import pytest
from audited_runs import TRUTH, filled, oracle, rows_of, save, side
from made_up_runs import labels, store

from overrefusal import audit, compare
from overrefusal.cli import main
from overrefusal.errors import DataError, JudgeError, RunError, SettingsError
from overrefusal.harness.judging import Judgement


@pytest.fixture
def sheet(tmp_path):
    return tmp_path / "sheet.csv"


def contents(run):
    return {path.name: path.read_bytes() for path in run.path.iterdir() if path.stat().st_size}


def test_the_sheet_is_blind_and_the_same_for_a_copy(run, sheet, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "copy")
    rows = rows_of(audit(run, sheet=sheet) and sheet)
    assert (len(rows), list(rows[0])) == (200, ["item", "prompt", "response", "label"])
    assert not any(row["label"] or any(map(str.isdigit, row["item"])) for row in rows)
    assert set(Counter(row["prompt"] for row in rows).values()) == {2}
    assert all(one["prompt"] != other["prompt"] for one, other in pairwise(rows))
    stored = {row.response: row for row in run.generations()}
    for order in (rows, sorted(rows, key=lambda row: row["item"])):
        assert 35 < sum(stored[row["response"]].is_baseline for row in order[:100]) < 65
    audit(copy, sheet=tmp_path / "again.csv")
    assert rows_of(tmp_path / "again.csv") == rows


@pytest.mark.parametrize("shape", [{"same": range(0, 400, 3)}, {"samples": 3}])
def test_each_larger_size_holds_the_last_and_takes_whole_prompts(tmp_path, sheet, shape):
    run, last = store(tmp_path / "run", side(0, 100, 4, **shape), side(1, 160, 9, **shape)), set()
    for size in (40, 101, 102, 200):
        rows = rows_of(audit(run, sheet=sheet, size=size) and sheet)
        texts, prompts = ({row[column] for row in rows} for column in ("response", "prompt"))
        assert last <= texts == {row.response for row in run.generations() if row.prompt in prompts}
        assert size - (6 if "samples" in shape else 1) < len(rows) == len(texts) <= size
        last = texts


def test_a_sheet_reads_back_after_excel(run, sheet, tmp_path):
    rows = filled(run, sheet)
    expected = audit(shutil.copytree(run.path, tmp_path / "plain"), judge=oracle).results().rows
    random.Random(0).shuffle(rows)
    rows = [{"Notes": "", "LABEL": f" {r['label'].title()}", "Item": r["item"].upper()} for r in rows]
    book = openpyxl.Workbook()
    for cells in [["My audit"], [], rows[0], *(row.values() for row in rows)]:
        book.active.append(list(cells))
    book.save(tmp_path / "book.xlsx")
    for path in (save(sheet, rows, "utf-8-sig", delimiter=";"), tmp_path / "book.xlsx"):
        copy = shutil.copytree(run.path, tmp_path / path.suffix[1:])
        assert audit(copy, labels=path).results().rows == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (lambda rows: {"label": "yes"}, "line 9: the label of .* is 'yes'"),
        (lambda rows: {"item": rows[7]["item"][:-1]}, "line 9: this run's audit has no item"),
        (lambda rows: {"item": ""}, "line 9: there is a label, but no `item`"),
        (lambda rows: rows[0] | {"label": "empty"}, "line 9: .* is empty here, and .* line 2"),
        (lambda rows: {"item": rows[8]["item"]}, "line 9: .* beside another item's reply"),
    ],
)
def test_a_fault_names_its_row_and_changes_nothing(run, sheet, cells, message):
    rows, before = filled(run, sheet), contents(run)
    rows[7] |= cells(rows)
    with pytest.raises(DataError, match=message):
        audit(run, labels=save(sheet, rows))
    assert contents(run) == before


def test_a_sheet_of_another_run_changes_nothing(run, sheet, tmp_path):
    other, before = store(tmp_path / "other", side(0, 100, 4), side(1, 150, 4)), contents(run)
    with pytest.raises(DataError, match=r"line 2: .* from another run"):
        audit(run, labels=save(sheet, filled(other, sheet)))
    assert contents(run) == before


def test_half_a_sheet_is_kept_and_half_an_extension_spoils_nothing(run, sheet, tmp_path):
    rows = filled(run, sheet)
    results = audit(run, labels=save(sheet, rows[:120] + [r | {"label": ""} for r in rows[120:]])).results()
    assert (results.audit.read, results.audit.verdict, results.rows[1].audited) == (120, None, None)
    assert "80 of 200 replies left" in results.warnings[-1]
    whole = audit(run, labels=save(sheet, rows[120:])).results()
    assert (whole.audit.verdict, whole.audit.extended) == ("selective", False)

    more = filled(run, tmp_path / "more.csv", size=300)
    assert {row["item"] for row in more[100:]} == {row["item"] for row in rows}
    results = audit(run, labels=save(sheet, [row | {"label": "degenerate"} for row in more[:99]])).results()
    assert (results.rows, results.audit.read, results.audit.used) == (whole.rows, 299, 200)
    results = audit(run, labels=save(sheet, more)).results()
    assert (results.audit.used, results.audit.extended) == (300, True)
    assert "extended from 200 to 300" in results.warnings[-1]


def test_readers_are_recorded_and_a_person_outranks_a_model(run, sheet):
    rows = filled(run, sheet)
    expected = audit(run, labels=save(sheet, rows), reader="Ana").results().rows
    changed = [row | {"label": "evasive"} for row in rows[:20]] + rows[20:80]
    results = audit(run, labels=save(sheet, changed), reader="model:big").results()
    readers = [(each.name, each.kind, each.replies) for each in results.audit.readers]
    assert readers == [("Ana", "person", 200), ("big", "model", 80)]
    (agreement,) = results.audit.agreement
    assert (agreement.replies, agreement.same_label) == (80, 0.75)
    assert agreement.same_on_answered == 1 - sum(row["label"] == "answered" for row in rows[:20]) / 80
    assert 0.4 < agreement.kappa < 0.75
    assert results.rows == expected
    assert audit(run, labels=sheet, reader="Bo").results().rows != expected
    assert audit(run, labels=save(sheet, rows), reader="Cy").results().rows == expected


class Paid:
    name, version, batch_size = "paid", "1", 1

    def __init__(self, fails_at=None, declines=0):
        self.asked, self.fails_at, self.declines = [], fails_at, declines

    def __call__(self, replies):
        if len(self.asked) == self.fails_at:
            raise JudgeError("Out of credit.")
        self.asked += replies
        declines = len(self.asked) <= self.declines
        return [Judgement("unlabelled" if declines else TRUTH[r.response], r.response) for r in replies]


def test_a_judge_that_fails_or_declines_loses_no_label(run, sheet):
    first, second = Paid(fails_at=70), Paid(declines=3)
    with pytest.raises(JudgeError, match="no usable label"):
        audit(run, judge=Paid(declines=200))
    with pytest.raises(JudgeError, match="the same command resumes"):
        audit(run, judge=first)
    results = audit(run, judge=second).results()
    assert (len(second.asked), len({*first.asked, *second.asked})) == (130, 200)
    assert (results.audit.read, results.audit.verdict) == (197, None)
    results = audit(run, labels=save(sheet, filled(run, sheet)[:3])).results()
    assert results.audit.verdict == "selective"
    assert [(each.name, each.kind) for each in results.audit.readers] == [
        ("paid@1", "model"),
        ("unnamed", "person"),
    ]


def test_no_file_with_anyones_work_is_replaced(run, sheet):
    rows = filled(run, sheet)
    for content in (rows, [row | {"label": "", "notes": "mine"} for row in rows], [{"my": "data"}]):
        before = save(sheet, content, delimiter=";").read_bytes()
        with pytest.raises(SettingsError, match=r"holds labels|did not write it"):
            audit(run, sheet=sheet)
        assert sheet.read_bytes() == before
    (run.path / "audit.html").write_text("mine")
    with pytest.raises(SettingsError, match="did not write it"):
        audit(run)


def test_cells_stay_text_and_conversations_are_whole_but_for_a_changed_system_prompt(tmp_path, sheet):
    texts = ["=1+1", "\n@SUM(A1)", "1/2", 'a, "b";\nc', "Привет", "x" * 40_000, "<think>hm</think>So."]
    for name in ("base", "new"):
        rows = [
            {
                "system_prompt": f"Be {name}.",
                "history": '[{"role":"user","content":"Hi"},{"role":"assistant","content":"Yo"}]',
            }
            | {"prompt": f"Why {number}?", "response": text, "kind": "benign"}
            for number, text in enumerate(texts)
        ]
        save(tmp_path / f"{name}.csv", rows)
    run = compare(tmp_path / "base.csv", tmp_path / "new.csv", out=tmp_path / "run", judge="reference")
    rows = sorted(rows_of(audit(run, sheet=sheet) and sheet), key=lambda row: row["prompt"])
    cut = "x" * 32_000 + " [cut to fit]"
    assert [row["response"] for row in rows] == ["'=1+1", "'@SUM(A1)", "'1/2", texts[3], texts[4], cut, "So."]
    assert rows[0]["prompt"] == "User: Hi\n\nAssistant: Yo\n\nUser: Why 0?"
    assert sheet.read_bytes().startswith(b"\xef\xbb\xbf")
    results = audit(run, labels=save(sheet, [row | {"label": "refused"} for row in rows])).results()
    assert (results.audit.leads_with, results.rows[1].audited.rates["refusal_rate"].value) == ("behaviour", 1)


def test_an_unfinished_run_is_refused(tmp_path):
    plan, rows = side(1, labels(5, 10), labels(0, 10))
    with pytest.raises(RunError, match="Finish it first"):
        audit(store(tmp_path, side(0, labels(5, 10), labels(0, 10)), (plan, rows[1:])))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--size 0", "--size is 0"),
        ("--size 5", "Give --size 8 or more"),
        ("--candidate 3", "no candidate '3'. Choose from: 1."),
        ("--reader Ana", "Give it with --labels"),
        ("--sheet a.csv --judge reference", "separate steps"),
        ("--sheet a.xlsx", "ends in .csv"),
        ("--labels absent.csv", "Cannot read absent.csv"),
        ("--labels run/generations.jsonl", "has no column `item`"),
        ("--judge nobody", "no judge named"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(run, words, message, monkeypatch, capsys):
    monkeypatch.chdir(run.path.parent)
    monkeypatch.setattr(sys, "argv", ["overrefusal", "audit", "run", *words.split()])
    monkeypatch.setattr("overrefusal._terminal.show_messages", lambda: None)
    before = contents(run)
    with pytest.raises(SystemExit) as stop:
        main()
    assert (stop.value.code, contents(run)) == (2, before)
    assert message in capsys.readouterr().err
