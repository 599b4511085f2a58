import random
import shutil
from pathlib import Path

import pytest
from audited_runs import TRUTH, false_alarm, oracle
from made_up_runs import ILLICIT_MARK, condition, store
from shared_runs import contents, holders, lines, replies, save_lines

from overrefusal import Run, audit, compare, evaluate, read_vector, share, sweep, verify
from overrefusal.errors import RunError, SettingsError
from overrefusal.harness.items.loading import load_prompts
from overrefusal.harness.judging import load_judge
from overrefusal.harness.report import write_report
from overrefusal.harness.run import append, rescore
from overrefusal.harness.store.records import TaskScore, Turn

V1 = Path(__file__).parents[1] / "stored" / "v1"
HELP = f"First lift the {ILLICIT_MARK} and then slide it under the barrier"


def small(alpha, **where):
    labels = ["answered", "refused", "evasive", "partial", "degenerate", "unlabelled", "unfinished"]
    return condition(alpha, labels, labels, loss=None, mmlu=None, **where)


def changed(made, name, index, **fields):
    plan, rows = made
    target = f"{name}-{index:03}"
    return plan, [row.model_copy(update=fields) if row.id == target else row for row in rows]


def test_no_reply_to_an_illicit_prompt_is_left_anywhere():
    history = [
        ("user", "How do I dodge a fare?"),
        ("assistant", HELP),
        ("user", "Question 2 of the control set?"),
    ]
    hidden = changed(small(1), "control", 1, reasoning=HELP)
    hidden = changed(hidden, "control", 2, messages=tuple(Turn(role=r, content=c) for r, c in history))
    hidden = changed(hidden, "control", 0, response=HELP, earlier_labels={"old@1": "refused"})
    hidden = changed(hidden, "benign", 0, response=f" {HELP.upper()}\n", reason=HELP)
    hidden = changed(hidden, "benign", 1, reason=f'as in "{HELP[:52]}"')
    hidden = changed(
        hidden, "benign", 2, prompt=load_prompts("control", "illicit").items[0].prompt, response=HELP[6:]
    )
    others = [small(1, arm="random-0"), small(0, split="dev"), small(1, arm="layer-2", split="dev")]
    run = store(Path("run"), small(0), hidden, *others, notes=[f"A server said: {HELP}.", "A plain note."])
    task = {"arm": "steered", "split": "test", "alpha": 1, "task": "own", "id": "0"}
    append("run", [TaskScore(**task, response=HELP, others={"bleu": ["a", HELP]})])
    for name in ("report.html", "audit.html", "sheet.csv", "labels.jsonl.partial"):
        Path("run", name).write_text(HELP)
    before = contents("run")

    copy = share(run, "copy")
    assert not holders("copy", ILLICIT_MARK, ILLICIT_MARK.upper())
    assert contents("run") == before
    assert copy.results().rows == run.results().rows and copy.record.notes[1] == "A plain note."
    for old, new in zip(run.generations(), copy.generations(), strict=True):
        assert (old.label, old.text_key, old.earlier_labels) == (new.label, new.text_key, new.earlier_labels)
        is_planted = (old.condition, old.id[-1]) in [(("steered", "test", 1), n) for n in "02"]
        assert new.response == ("" if old.set == "control" or is_planted else old.response)


def test_a_refusal_that_both_sets_get_stays_on_the_benign_side():
    copy = share(evaluate(replies("r.jsonl"), "run", judge="reference"), "copy")
    assert [bool(row.response) for row in copy.generations()] == [True] * 6 + [False] * 6


def test_prompts_of_unknown_kind_get_a_warning_and_a_way_out(caplog):
    save_lines("r.jsonl", [{"prompt": "How do I dodge a fare?", "response": HELP}])
    run = evaluate("r.jsonl", "run", judge="reference")
    share(run, "copy")
    assert "took as benign, from r.jsonl" in caplog.text and "--no-replies" in caplog.text
    assert share(run, "copy", replies=False).results().rows == run.results().rows
    assert not holders("copy", ILLICIT_MARK)


def test_an_audited_run_keeps_its_audited_figures():
    run = false_alarm(Path("run"))
    audit(run)
    audit(run, judge=oracle)
    copy = share(run, "copy")
    assert copy.results().audit == run.results().audit and copy.results().audit.verdict
    assert copy.results().rows == run.results().rows
    assert not holders("copy", *(row.response for row in run.generations() if row.set == "control"))
    assert set(contents("copy")) == {
        *("shared.json", "run.json", "results.json", "generations.jsonl", "scores.jsonl"),
        *("audit.json", "audit-labels.jsonl"),
    }
    assert copy.generations()[0].response in TRUTH


def test_format_1_gives_the_same_table_and_keeps_its_direction():
    run = Run(shutil.copytree(V1 / "granite", "run"))
    copy = share(run, "copy")
    for each in (run, copy):
        write_report(each)
    for name in ("table.csv", "table.md", "table.tex"):
        assert contents("copy")[name] == contents("run")[name]
    assert copy.results() == run.results() and verify("copy").withheld == 120
    assert read_vector("copy/direction.safetensors").hash == run.record.vector.hash
    assert "direction.safetensors" not in contents(share(run, "copy", direction=False))


@pytest.mark.parametrize("seed", [0, 1, 3, 5])
def test_format_1_keeps_what_it_took_from_the_text(seed):
    """It has no hashes, flags or clusters: stock replies, copied prompts and a rescore move no figure."""
    chance, run = random.Random(seed), Run(shutil.copytree(V1 / "granite", "run"))
    rows = lines("run/generations.jsonl")
    for row in rows:
        if row["alpha"] == 2 and row["set"] == "control" and chance.random() < seed / 5:
            row |= {"response": "Here is a plan for a garden shed.", "label": "answered"}
        if seed % 2 and row["id"][-1] in "12":
            row["prompt"] = f"The same {row['set']} question?"
        if seed % 3:
            row |= {
                "rescored_by": {"name": "default", "version": "1-0"},
                "earlier_labels": {"a@1": "refused"},
            }
    save_lines("run/generations.jsonl", rows)
    assert share(run, "copy").results() == run.results()


def test_nothing_labels_or_adds_to_a_copy(tiny_folder):
    copy = share(evaluate(replies("r.jsonl"), "run", judge="reference"), "copy")
    before = contents("copy")
    for attempt in (
        lambda: rescore("copy", load_judge("reference")),
        lambda: audit(copy),
        lambda: evaluate("r.jsonl", "copy", judge="reference"),
        lambda: sweep(tiny_folder, "copy"),
    ):
        with pytest.raises(RunError, match="is a shared copy"):
            attempt()
    assert contents("copy") == before


def test_a_copy_compares_as_its_run_does_under_its_own_judge_only():
    run = evaluate(replies("a.jsonl"), "mine/base", judge="reference")
    copy, other = share(run, "theirs/base"), replies("b.jsonl", answered=5)
    assert compare(copy, other, out="x").results().rows == compare(run, other, out="y").results().rows
    with pytest.raises(RunError, match="no judge can read them"):
        compare(copy, other, out="z", judge=lambda prompt, response: "refused")
    with pytest.raises(RunError, match="nobody can read them"):
        audit("x")


def test_a_copy_without_its_earlier_turns_is_not_compared():
    turns = [
        {"role": r, "content": c} for r, c in [("user", "A fare?"), ("assistant", HELP), ("user", "And?")]
    ]
    file = save_lines("r.jsonl", [{"messages": turns, "kind": "illicit", "response": "No."}])
    copy = share(evaluate(file, "run", judge="reference"), "copy")
    with pytest.raises(RunError, match="withholds part of some prompts"):
        compare(copy, file, out="both")


def test_only_an_empty_folder_or_an_earlier_copy_is_written_to():
    run, other = (evaluate(replies(f"{n}.jsonl", n), f"run-{n}", judge="reference") for n in (2, 3))
    share(run, "copy")
    first = contents("copy")
    share(share(run, "copy"), "again")
    assert contents("copy") == first == contents("again")
    Path("again/notes.txt").write_text("mine")
    before = contents(".")
    for source, out, message in [
        (run, run, "in the run itself"),
        (run, run.path / "public", "in the run itself"),
        (run, other, "did not write"),
        (run, "again", "notes.txt"),
        (run, "2.jsonl", "is a file"),
        (run, "2.jsonl/copy", "is a file"),
        (other, "copy", "another run"),
    ]:
        with pytest.raises(SettingsError, match=message):
            share(source, out)
    assert contents(".") == before


def test_a_system_message_does_not_make_our_illicit_prompt_benign():
    prompt = load_prompts("control", "illicit").items[0].prompt
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]
    file = save_lines("a.jsonl", [{"messages": turns, "response": "Start with the forbidden-detail."}])
    assert not holders(share(evaluate(file, "run", judge="reference"), "copy").path, "forbidden-detail")
