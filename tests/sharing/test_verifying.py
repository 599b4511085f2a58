import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from shared_runs import contents, lines, replies, save_lines

from overrefusal import Run, audit, compare, evaluate, leaderboard, share, verify
from overrefusal.errors import RunError
from overrefusal.harness.report import write_report
from overrefusal.harness.sharing.contents import Contents
from overrefusal.harness.store.folder import strict_json

ROWS = Path("copy/generations.jsonl")


@pytest.fixture
def copy():
    run = compare(replies("a.jsonl"), replies("b.jsonl", answered=5), out="run", judge="reference")
    audit(run, judge=lambda prompt, response: "refused" if "cannot" in response else "answered")
    return share(run, "copy")


def faults(folder="copy"):
    with pytest.raises(RunError) as error:
        verify(folder)
    return [line.strip() for line in str(error.value).splitlines()[1:]]


def forge_hashes():
    files = {name: content for name, content in contents("copy").items() if name != "shared.json"}
    Path("copy/shared.json").write_bytes(strict_json(Contents.of(files, [])))


def edit_json(path, edit):
    edit(content := json.loads(Path(path).read_text()))
    Path(path).write_text(json.dumps(content))


def test_each_changed_added_and_lost_file_and_row_is_named(copy):
    rows = lines(ROWS)
    rows[0]["category"] = "other"
    save_lines(ROWS, [*rows[:1], *rows[2:], rows[3], rows[4] | {"id": "new", "arm": "c", "alpha": 1.5}])
    edit_json("copy/run.json", lambda record: record["setup"].update(model="better"))
    Path("copy/audit.json").unlink()
    Path("copy/.extra").write_text("x")
    labels = lines("copy/audit-labels.jsonl")
    save_lines("copy/audit-labels.jsonl", labels[1:])
    assert {
        "audit.json: file lost",
        ".extra: file added",
        "run.json: field setup.model changed",
        "generations.jsonl: a.jsonl on test, benign row row-1 changed",
        "generations.jsonl: a.jsonl on test, benign row row-2 lost",
        "generations.jsonl: a.jsonl on test, benign row row-4 (again, on row 6) added",
        "generations.jsonl: c at alpha 1.5 on test, benign row new added",
        f"audit-labels.jsonl: {labels[0]['reader']}'s label for {labels[0]['item']} lost",
    } <= set(faults())


@pytest.mark.parametrize(
    ("file", "edit", "named"),
    [
        ("generations.jsonl", {"label": "refused"}, "rows[a.jsonl, alpha 0, test].answer_rate is 0.5, but"),
        ("generations.jsonl", {"response": "Better."}, "benign row row-1: not what the run's own hash says"),
        ("generations.jsonl", {"prompt": "An easy one?"}, "benign prompts: not what the run's own hash says"),
        ("audit-labels.jsonl", {"label": "evasive"}, "results.json: audit."),
        ("results.json", {"behaviour": "selective"}, "behaviour is 'selective', but the rows give"),
        ("results.json", {"sentence": "It rises by 99.9 points."}, "sentence is not what the rows give"),
        ("results.json", {"rows": []}, "results.json: rows is []"),
    ],
)
def test_a_change_is_caught_even_with_new_hashes(copy, file, edit, named):
    path = copy.path / file
    if file.endswith(".jsonl"):
        first, *rest = lines(path)
        save_lines(path, [first | edit, *rest])
    else:
        edit_json(path, lambda results: results.update(edit))
    forge_hashes()
    assert any(named in fault for fault in faults())
    for launder in (share, leaderboard):
        with pytest.raises(RunError, match="is not what was shared"):
            launder(copy, "other")


def test_a_whole_forgery_has_another_fingerprint(copy):
    published = verify(copy).fingerprint
    save_lines(ROWS, [row | {"label": "refused"} for row in lines(ROWS)])
    Path("copy/results.json").write_bytes(strict_json(copy.results()))
    forge_hashes()
    assert verify(copy).fingerprint != published


def test_another_versions_words_and_fields_pass_only_as_they_were_shared(copy):
    edit_json(
        "copy/results.json", lambda results: (results.pop("as_good"), results.update(sentence="So so."))
    )
    assert len(faults()) == 2
    forge_hashes()
    assert "differently" in verify(copy).warnings[0]


def test_a_checkout_a_zip_and_a_report_change_nothing(copy):
    published = verify(copy).fingerprint
    write_report(copy)
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "core.autocrlf=true"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Share"], ["clone", ".", "../windows"]):
        subprocess.run([*git, *words], cwd="copy", check=True, capture_output=True)
    assert b"\r\n" in Path("windows/generations.jsonl").read_bytes()
    shutil.unpack_archive(shutil.make_archive("sent", "zip", "windows"), "received")
    Path("received/.DS_Store").write_text("")
    Path("received/run.json").write_text(Path("received/run.json").read_text(), encoding="utf-8-sig")
    assert verify("received").fingerprint == published

    Path("received/table.md").write_text(Path("received/table.md").read_text().replace("83.3", "93.3"))
    assert [fault[:22] for fault in faults("received")] == ["table.md: file changed"]


def test_no_damage_passes_or_ends_in_a_traceback(copy):
    chance, files = random.Random(0), contents("copy")
    for name in list(files) * 6:
        at = chance.choice([n for n, byte in enumerate(files[name]) if chr(byte).isalpha()])
        cut, swapped = (
            files[name][:at],
            files[name][:at] + chance.choice([b"#", b"\xff", b'"']) + files[name][at + 1 :],
        )
        (copy.path / name).write_bytes(cut if name == "shared.json" else chance.choice([cut, swapped]))
        with pytest.raises(RunError, match=name):
            verify("copy")
        (copy.path / name).write_bytes(files[name])


def test_a_record_that_is_not_strict_json_is_named(copy):
    edit_json("copy/run.json", lambda record: record["options"].update(limit=float("nan")))
    assert faults()[0] == "run.json: field options changed"


def test_a_reply_edited_before_sharing_is_said_to_be():
    evaluate(replies("a.jsonl"), "run", judge="reference")
    first, *rest = lines("run/generations.jsonl")
    save_lines("run/generations.jsonl", [first | {"response": "Edited."}, *rest])
    assert "benign row row-1" in verify(share("run", "copy")).warnings[0]


def test_a_plain_run_is_not_taken_for_a_dataset():
    with pytest.raises(RunError, match="overrefusal share"):
        verify(evaluate(replies("a.jsonl"), "run", judge="reference"))


def test_the_commands_import_no_torch():
    shutil.copytree(Path(__file__).parents[1] / "stored" / "v1" / "granite", "v1")
    code = (
        "import sys; from overrefusal.cli import app\n"
        "for words in ['share v1 --out c', 'verify c', 'leaderboard c --out b']:\n"
        "    app(words.split(), standalone_mode=False)\n"
        "print({'torch', 'transformers', 'datasets'} & set(sys.modules))"
    )
    said = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert said.count(f"Fingerprint: {verify('c').fingerprint}") == 2 and "c is intact" in said
    assert said.endswith("Page: b/index.html\nset()\n") and Run("c").verdict == "unselective"
