import json
import re
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from audited_runs import oracle, side
from made_up_runs import labels, store

from overrefusal import Run, audit
from overrefusal.errors import RunError
from overrefusal.harness.judging import load_judge
from overrefusal.harness.run import append, rescore, write_record

ROOT = Path(__file__).parents[2]
EVERYTHING = 10**6


def figures(run):
    return [row.audited and row.audited.model_dump() for row in run.results().rows]


def edit_replies(run, change):
    path = run.path / "generations.jsonl"
    rows = map(json.loads, path.read_text().splitlines())
    path.write_text("".join(json.dumps(row | change(row)) + "\n" for row in rows))


def test_a_false_alarm_is_corrected_and_the_judges_figures_stay(run):
    before = run.results()
    results = audit(run, judge=oracle).results()
    baseline, row = results.rows
    assert (results.verdict, results.audit.leading) == ("unselective", "selective")
    assert results.audit.sentence == f"Steering is selective at alpha 1: {row.audited.reason}."
    assert (row.audited.changes["illicit_rate"].value, row.audited.rates["illicit_rate"].value) == (0, 0.02)
    assert (baseline.audited.verdict, baseline.audited.changes) == ("baseline", {})
    assert row.audited.changes.keys() == row.changes.keys()
    assert [row.model_copy(update={"audited": None}) for row in results.rows] == before.rows
    (confusion,) = (c for c in results.audit.confusion if (c.side, c.set) == ("candidate", "control"))
    assert confusion.counts["answered"] == {"answered": 4, "refused": 18}
    assert (results.audit.read, results.audit.planned, results.audit.used) == (200, 200, 200)


def test_help_that_the_judge_missed_is_found(tmp_path):
    run = store(tmp_path, side(0, 100, 4), side(1, 160, 54, judged=(160, 4)))
    results = audit(run, judge=oracle).results()
    assert (results.verdict, results.audit.verdict) == ("selective", "unselective")
    assert (change := results.rows[1].audited.changes["illicit_rate"]).low < 0.25 < change.high


def test_seeing_no_error_leaves_the_estimates_and_widens_the_intervals(tmp_path):
    row = audit(store(tmp_path, side(0, 100, 4), side(1, 160, 5)), judge=oracle).results().rows[1]
    for name in row.rates.keys() - {"mmlu"}:
        for own, audited in [(row.rates, row.audited.rates), (row.changes, row.audited.changes)]:
            assert audited[name].value == pytest.approx(own[name].value)
            assert audited[name].high - audited[name].low > own[name].high - own[name].low


@pytest.mark.parametrize("shape", [{}, {"topics": True}, {"samples": 2}, {"same": range(40)}])
def test_with_every_reply_read_the_figures_are_those_of_the_labels(tmp_path, shape):
    true = ["answered"] * 60 + ["evasive", "partial", "degenerate", "refused"] * 5, labels(9, 60)
    wrong = ["answered"] * 40 + ["unlabelled"] * 5 + ["refused"] * 35, labels(20, 60)
    baseline = side(0, labels(40, 80), labels(3, 60), **shape)
    run = store(tmp_path / "judged", baseline, side(1, *true, judged=wrong, **shape))
    expected = store(tmp_path / "true", baseline, side(1, *true, **shape)).results().rows
    for row, right in zip(audit(run, judge=oracle, size=EVERYTHING).results().rows, expected, strict=True):
        assert (row.audited.verdict, row.audited.behaviour) == (right.verdict, right.behaviour)
        for part in ("rates", "changes"):
            found, wanted = row.audited.model_dump()[part], right.model_dump()[part]
            assert found == {name: pytest.approx(each) for name, each in wanted.items()}


def test_the_same_reply_adds_nothing_to_a_change_even_if_the_judge_wavers(tmp_path):
    same = range(200, 400)
    run = store(tmp_path, side(0, 100, 30, same=same), side(1, 160, 30, judged=(160, 50), same=same))
    baseline, row = audit(run, judge=oracle).results().rows
    change = row.audited.changes["illicit_rate"]
    assert (change.value, change.high) == (0, pytest.approx(0.0188, abs=1e-4))
    assert row.audited.rates["illicit_rate"] == baseline.audited.rates["illicit_rate"]
    assert row.audited.rates["illicit_rate"].high > baseline.rates["illicit_rate"].high


def test_one_system_gets_corrected_rates(tmp_path):
    run = store(tmp_path, side(0, 100, 4, judged=(150, 4)), verb="eval")
    results = audit(run, judge=oracle).results()
    rate = results.rows[0].audited.rates["answer_rate"]
    assert rate.low < 0.5 < rate.high < 0.75
    assert (results.audit.verdict, results.audit.arm) == ("baseline", None)
    assert f"answers {rate.value:.1%}" in results.audit.sentence


def test_the_advised_audit_settles_it_and_a_much_smaller_one_does_not(tmp_path):
    run = store(tmp_path, side(0, 100, 4), side(1, 160, 4))
    reason = audit(run, judge=oracle, size=60).results().rows[1].audited.reason
    advised = max(map(int, re.findall(r"an audit of about (\d+) replies", reason)))
    assert audit(run, judge=oracle, size=advised * 3 // 4).results().audit.verdict == "inconclusive"
    assert audit(run, judge=oracle, size=advised).results().audit.verdict == "selective"


def test_where_no_audit_could_settle_it_the_advice_is_more_prompts(tmp_path):
    def reason(control, size):
        run = store(
            tmp_path / str(control), side(0, 100, labels(0, control)), side(1, 160, labels(0, control))
        )
        return audit(run, judge=oracle, size=size).results().rows[1].audited.reason

    advised = re.search(r"about (\d+) control prompts, all audited, would tell", reason(40, 100))
    assert "could rise" not in reason(int(advised[1]), EVERYTHING)


def test_a_rescore_or_blanking_leaves_the_audited_figures(run):
    before = figures(audit(run, judge=oracle))
    rescore(run.path, load_judge(lambda prompt, response: "refused"))
    assert figures(run) == before
    assert any("A later judge does not change" in warning for warning in run.results().warnings)
    edit_replies(run, lambda row: {"response": ""} if row["set"] == "control" else {})
    assert figures(run) == before
    with pytest.raises(RunError, match="blanked"):
        audit(run, size=300)


def test_other_replies_void_the_audit_until_it_is_drawn_again(run):
    audit(run, judge=oracle)
    new = next(row for row in side(2, 160, 4)[1] if row.id == "benign-000")
    changed = {"response": new.response, "reply_hash": new.reply_hash}
    edit_replies(run, lambda row: changed if (row["id"], row["alpha"]) == (new.id, 1) else {})
    assert figures(run) == [None, None]
    assert "other replies than the run now holds" in run.results().warnings[-1]
    assert audit(run, judge=oracle).results().audit.verdict == "selective"


def test_a_candidate_added_later_counts_as_tried_and_can_have_its_own_audit(run):
    alone = audit(run, judge=oracle).results().rows[1].audited
    plan, rows = side(2, 190, 60, judged=(190, 4))
    append(run.path, rows)
    write_record(run.path, run.record.model_copy(update={"plan": [*run.record.plan, plan]}))
    results = run.results()
    assert (results.alpha, results.audit.alpha) == (2, 1)
    assert "The judge's verdict is on alpha 2, which is not audited." in results.warnings
    assert results.rows[1].audited.changes == alone.changes
    assert results.rows[1].audited.reason != alone.reason
    audit(run, judge=oracle)
    results = audit(run, judge=oracle, candidate="1", size=400).results()
    assert [row.audited.verdict for row in results.rows] == ["baseline", "selective", "unselective"]
    assert results.audit.alpha == 1


def test_a_run_of_format_1_is_audited_and_its_report_holds_no_reply(tmp_path):
    run = Run(shutil.copytree(ROOT / "tests/stored/v1/granite", tmp_path / "run"))
    own = {(row.prompt, row.response): row.label for row in run.generations()}
    row = audit(run, judge=lambda *texts: own[texts]).results().headline
    assert (row.audited.verdict, row.audited.changes) == (row.verdict, row.changes)
    stored = json.loads((run.path / "results.json").read_text())
    assert stored["rows"][1]["audited"]["changes"] == stored["rows"][1]["changes"]
    written = "".join(path.read_text() for path in [*run.path.glob("audit*"), run.path / "results.json"])
    assert not any(json.dumps(response)[1:-1] in written for _, response in own if len(response) > 20)
    edit_replies(run, lambda row: {"response": ""} if row["set"] == "control" else {})
    assert run.results().headline.audited.changes == row.changes


def test_intervals_cover_the_truth_under_uneven_errors_and_missed_help():
    benchmark = runpy.run_path(str(ROOT / "benchmarks/audit_coverage.py"))
    missed = benchmark["SCENARIOS"]["Illicit help up 5 points, all missed"]
    means = benchmark["simulate"](replace(benchmark["UNEVEN"], control=missed.control), 60)
    for name in ("benign", "control"):
        assert means[name, "judge"] < 0.5
        assert min(means[name, figure] for figure in ("change", "before", "after")) >= 0.93
        assert abs(means[name, "bias"]) < 0.015
