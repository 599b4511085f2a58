import multiprocessing
import os
import signal

import pytest
from made_up_runs import SETUP, condition, reply, store

from overrefusal.errors import RunError
from overrefusal.harness.judging import Judgement, load_judge
from overrefusal.harness.run import append, open_for_writing, rescore, tidy
from overrefusal.harness.store.records import JudgeInfo


class Stern:
    name, version = "stern", "2"

    def __call__(self, replies):
        return [Judgement("refused", "always") for _ in replies]


@pytest.fixture
def run(tmp_path):
    return store(tmp_path, condition(0, ["answered", "refused"], None, None, None))


def test_old_labels_are_kept_and_disagreements_returned(run):
    (changed,) = rescore(run.path, Stern())
    assert (changed.id, changed.before, changed.after) == ("benign-000", "answered", "refused")
    assert run.results().rows[0].answer_rate == 0
    assert "labelled again by stern@2, after rules@1" in run.results().warnings[-1]
    rescore(run.path, load_judge("reference"))
    assert run.generations()[0].earlier_labels == {"rules@1": "answered", "stern@2": "refused"}
    assert run.record.setup.judge.name == "reference"


def test_it_needs_the_lock_and_the_old_judge_cannot_resume(run):
    with open_for_writing(run.path, SETUP), pytest.raises(RunError, match="Another process"):
        rescore(run.path, Stern())
    rescore(run.path, Stern())
    with pytest.raises(RunError, match=r"judge\.name was 'stern'"), open_for_writing(run.path, SETUP):
        pass


@pytest.mark.parametrize(
    ("renames", "name", "version"), [(0, "rules", "1"), (1, "rules", "1"), (2, "stern", "2")]
)
def test_a_kill_at_any_step_leaves_labels_with_their_own_judge(run, renames, name, version):
    def die_midway():
        sync, survived = os.fsync, iter(range(renames))
        os.fsync = lambda fd: (
            os.kill(os.getpid(), signal.SIGKILL) if next(survived, None) is None else sync(fd)
        )
        rescore(run.path, Stern())

    process = multiprocessing.get_context("fork").Process(target=die_midway)
    process.start()
    process.join()
    judge = JudgeInfo(name=name, version=version)
    assert (process.exitcode, run.record.setup.judge) == (-signal.SIGKILL, judge)
    assert run.generations()[0].label == ("refused" if name == "stern" else "answered")
    with open_for_writing(run.path, SETUP.model_copy(update={"judge": judge})):
        append(run.path, [reply(alpha=-1)])
        tidy(run.path)
    assert run.record.setup.judge == judge
