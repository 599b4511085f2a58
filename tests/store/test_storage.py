import json
import multiprocessing
import random
import resource
import signal
import time

import pytest
from made_up_runs import ILLICIT_MARK, SETUP, condition, record, reply, store

from overrefusal.errors import RunError
from overrefusal.harness.run import Run, append, open_for_writing, tidy, write_record
from overrefusal.harness.store.records import DataInfo

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def run(tmp_path):
    write_record(tmp_path, record())
    return Run(tmp_path)


@pytest.fixture
def replies_file(run):
    append(run.path, [reply(0), reply(1), reply(2)])
    return run.path / "generations.jsonl"


def test_a_second_writer_is_refused_until_the_first_is_killed(tmp_path):
    holding = FORK.Event()

    def hold():
        with open_for_writing(tmp_path, SETUP):
            holding.set()
            time.sleep(60)

    writer = FORK.Process(target=hold)
    writer.start()
    try:
        assert holding.wait(30)
        with pytest.raises(RunError, match="Another process"), open_for_writing(tmp_path, SETUP):
            pass
    finally:
        writer.kill()
        writer.join()
    with open_for_writing(tmp_path, SETUP):
        write_record(tmp_path, record())


def test_changed_settings_are_named_and_the_same_ones_resume(run):
    append(run.path, [reply()])
    data = SETUP.data | {"benign": DataInfo(name="test", rows=200, fingerprint="b2")}
    changed = SETUP.model_copy(update={"dtype": "bfloat16", "data": data})
    with pytest.raises(RunError) as refusal, open_for_writing(run.path, changed):
        pass
    assert "dtype was 'float32', now 'bfloat16'; data.benign.fingerprint was 'b1', now 'b2'." in str(
        refusal.value
    )
    with open_for_writing(run.path, SETUP):
        assert run.record.setup.dtype == "float32"


@pytest.mark.parametrize("name", ["thesis.tex", "generations.jsonl"])
def test_a_folder_of_other_things_is_left_untouched(tmp_path, name):
    (tmp_path / name).write_text("mine")
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(RunError, match=name), open_for_writing(path, SETUP):
            pass
        with pytest.raises(RunError, match="is not a run"):
            Run(path)
    assert list(tmp_path.iterdir()) == [tmp_path / name]


def test_what_an_early_kill_leaves_is_fine(tmp_path):
    for name in [".writer.lock", "run.json.partial"]:
        (tmp_path / name).write_text("{")
    with open_for_writing(tmp_path, SETUP):
        write_record(tmp_path, record())
    assert Run(tmp_path).generations() == []


def test_an_error_inside_the_writer_is_not_disguised(run):
    with pytest.raises(FileNotFoundError), open_for_writing(run.path, SETUP):
        (run.path / "absent").read_text()


def test_any_text_survives(run):
    row = reply(response='\u2028\u2029\x85\r\n\x00"\\ \udc80 一道 😀', prompt="\ud800")
    append(run.path, [row])
    tidy(run.path)
    assert run.generations() == [row]
    assert len((run.path / "generations.jsonl").read_text().splitlines()) == 1


def test_a_file_cut_anywhere_is_read_unchanged_and_resumes_to_the_same_bytes(run, replies_file):
    whole, rows = replies_file.read_bytes(), run.generations()
    first_end = whole.index(b"\n")
    for cut in [
        0,
        1,
        first_end,
        first_end + 1,
        len(whole) - 1,
        *random.Random(0).sample(range(len(whole)), 20),
    ]:
        replies_file.write_bytes(whole[:cut])
        kept = run.generations()
        assert kept == rows[: whole[: cut + 1].count(b"\n")]
        assert replies_file.read_bytes() == whole[:cut]
        append(run.path, rows[len(kept) :])
        tidy(run.path)
        assert replies_file.read_bytes() == whole


def test_a_file_saved_by_a_windows_editor_reads_the_same(run, replies_file):
    rows = run.generations()
    replies_file.write_bytes(b"\xef\xbb\xbf" + replies_file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert run.generations() == rows


@pytest.mark.parametrize("line", [b'{"arm', b"\xff\xfe", b"[]", b'{"label": "%s"}' % ILLICIT_MARK.encode()])
def test_damage_in_the_middle_is_reported_without_its_text(run, replies_file, line):
    first, _, last = replies_file.read_bytes().splitlines()
    replies_file.write_bytes(b"\n".join([first, line, last, b""]))
    with pytest.raises(RunError, match=r"Line 2 of .*generations") as damage:
        run.generations()
    assert ILLICIT_MARK not in str(damage.value)


@pytest.mark.parametrize(
    ("content", "words"),
    [('{"format": 3}', "Upgrade"), ("{", "damaged"), ("[]", "damaged"), ("{}", "command")],
)
def test_a_newer_or_damaged_record_is_refused(tmp_path, content, words):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(RunError, match=words):
        Run(tmp_path)


def test_a_repeated_key_counts_once(run):
    append(run.path, [reply(0, "refused"), reply(0, "answered"), reply(0, name="control", id="benign-000")])
    assert [(row.set, row.label) for row in run.generations()] == [
        ("benign", "refused"),
        ("control", "answered"),
    ]


def test_several_ranks_end_with_the_bytes_of_one(tmp_path):
    plan, rows = condition(0)
    alone = store(tmp_path / "alone", (plan, rows))
    shared = store(tmp_path / "ranks", (plan, []))
    random.Random(0).shuffle(rows)

    def work(own):
        for start in range(0, len(own), 25):
            append(shared.path, own[start : start + 25])

    ranks = [FORK.Process(target=work, args=[rows[rank::3]]) for rank in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    for run in (alone, shared):
        tidy(run.path)
    for name in ["generations.jsonl", "scores.jsonl"]:
        assert (shared.path / name).read_bytes() == (alone.path / name).read_bytes()


def test_a_write_that_runs_out_of_room_loses_nothing_and_resumes(run, replies_file):
    rows = [reply(index) for index in range(9)]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (replies_file.stat().st_size + 100, limits[1]))
    try:
        with pytest.raises(RunError, match="same command then resumes"):
            append(run.path, rows[3:])
        with pytest.raises(RunError, match=r"run\.json"):
            write_record(run.path, record(notes=["long" * 9999]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (run.generations(), run.record.notes) == (rows[:3], [])
    append(run.path, rows[3:])
    assert [json.loads(line)["id"] for line in replies_file.read_text().splitlines()] == [
        row.id for row in rows
    ]
