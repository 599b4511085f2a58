from collections import Counter

from made_up_runs import condition, reply, store

import overrefusal
from overrefusal.harness import run as runs
from overrefusal.harness.judging import Judgement, Reply, load_judge
from overrefusal.harness.labelling import judgements_as_made, waiting_for_labels
from overrefusal.harness.store import rows


def counting(calls):
    def judge(prompt, response):
        calls[prompt, response] += 1
        return "answered"

    return judge


def test_a_reply_that_a_file_and_a_model_both_give_is_judged_once(tiny_folder, replies_file):
    options = {"measures": ["refusal"], "max_new_tokens": 5}
    made = overrefusal.evaluate(tiny_folder, "made", limit=3, judge="reference", **options).generations()
    file = replies_file("same.csv", [{"prompt": row.prompt, "response": row.response} for row in made])
    calls = Counter()
    run = overrefusal.compare(tiny_folder, file, out="run", judge=counting(calls), **options)
    assert len(run.generations()) == 6 and list(calls.values()) == [1, 1, 1]


def test_reasoning_that_no_judge_reads_makes_no_new_reply(tmp_path):
    stored = [reply(label=None, alpha=alpha, reasoning=f"thought {alpha}") for alpha in range(3)]
    assert len(waiting_for_labels(tmp_path, stored, load_judge("reference"))) == 1


def test_a_judge_that_is_told_of_a_cut_still_sees_it():
    class ByEnding:
        name = version = "1"

        def __call__(self, replies):
            return [Judgement("answered", each.finish_reason) for each in replies]

    replies = [Reply("Why?", "Because.", ending) for ending in ("stop", "length", "stop")]
    (found,) = judgements_as_made(load_judge(ByEnding()), replies)
    assert [found[index].reason for index in range(3)] == ["stop", "length", "stop"]


def test_a_run_concludes_once_until_its_files_change(tmp_path, monkeypatch):
    run, concluded, conclude = store(tmp_path / "run", condition(0), condition(1, 150)), [], runs.conclude
    monkeypatch.setattr(runs, "conclude", lambda *inputs: concluded.append(1) or conclude(*inputs))
    run.results().rows.clear()
    assert run.results().rows[1].answer_rate == 0.75 and len(concluded) == 1
    # Of the same length, and at once, so that neither the file's size nor its time tells.
    path = run.path / rows.GENERATIONS
    path.write_bytes(path.read_bytes().replace(b'"label": "answered"', b'"label":  "refused"'))
    assert run.results().rows[1].answer_rate == 0
    assert run.generations() == rows.read_generations(run.path)
