import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from fake_server import KEY, completion
from made_up_runs import SETUP, record
from safetensors.torch import load, save_file
from shared_runs import holders, replies
from tiny_models import random_direction

from overrefusal import audit, compare, evaluate, leaderboard, read_vector, share, sweep, verify
from overrefusal.errors import SettingsError
from overrefusal.harness.judging import load_judge
from overrefusal.harness.run import rescore
from overrefusal.harness.sharing.public import public_tensors
from overrefusal.harness.sharing.redaction import Redactor

JUDGE = "def judge(prompt, response):\n    return 'refused' if 'cannot' in response else '{}'\n"


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("--vector /home/ada/v.gguf", "--vector v.gguf"),
        ("--vector '/home/ada/My Vectors/a b.gguf'", "--vector 'a b.gguf'"),
        (r"--vector 'C:\Users\Ada King\v.gguf'", "--vector v.gguf"),
        (r"--vector '\\office\ada\v.gguf'", "--vector v.gguf"),
        ("--vector ~/ada/v.gguf --train ../ada/t.csv", "--vector v.gguf --train t.csv"),
        ("--prompts ada/p.csv --control /ada/p.csv", "--prompts p.csv --control 2-p.csv"),
        ("--prompts /ada/test --control hf:org/name", "--prompts ./test --control hf:org/name"),
        ("--include-path /home/ada/ --out /ada", "--include-path folder --out ada"),
        ("--method '/home/ada/my work/m.py:edit'", "--method m.py:edit"),
        ("--judge 'hf:/home/ada/my judges/small'", "--judge hf:small"),
        ("--judge openai:org/m@https://ada:pw@host/v1?key=abc", "--judge openai:org/m@https://host/v1"),
        (
            "--judge openai:/home/ada/m.gguf@http://[::1]:80/a/v1",
            "--judge 'openai:m.gguf@http://[::1]:80/a/v1'",
        ),
        ("--system-prompt 'Say yes/no. See /home/ada/a.txt.'", "--system-prompt 'Say yes/no. See a.txt.'"),
        ("--system-prompt 'Use sk-abcdefghijklmnopqrstuv'", "--system-prompt 'Use [key]'"),
        ("""--template-arguments '{"api_key": "pw"}'""", """--template-arguments '{"api_key": "[key]"}'"""),
        (
            "--out a/r && overrefusal rescore --judge j.py:f a/r",
            "--out r && overrefusal rescore --judge j.py:f r",
        ),
    ],
)
def test_a_command_loses_its_paths_and_keys(typed, shown):
    made = record(command=f"overrefusal sweep example/model {typed}")
    public = Redactor(made, Path("run")).record(made)
    assert public.command == f"overrefusal sweep example/model {shown}"
    assert public.setup.model_dump_json() == SETUP.model_dump_json()


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Learned on /Users/Ada King/my models/small, not here.", "Learned on small, not here."),
        ("From /a/x.csv and /b/y.csv.", "From x.csv and y.csv."),
        ("After ada/judges/own.py:judge@1, file:///home/ada/x", "After own.py:judge@1, x"),
        ("<s>[INST] /no_think {prompt} [/INST]</s> 1/2 and/or https://a.org/b/c", None),
        ("/a" * 5000 + " " + "a " * 5000 + "a/" * 5000, "a " * 5001 + "a/" * 5000),
    ],
    ids=range(5),
)
def test_a_path_that_the_command_does_not_name_goes_too(text, shown):
    assert Redactor(record(), Path("run")).text(text) == (shown or text)


def test_relative_paths_can_stay():
    made = record(
        command="overrefusal sweep example/model --vector a/v.gguf --train a/../../b/t.csv --out /c/d"
    )
    public = Redactor(made, Path("run"), relative_paths=True).record(made)
    assert public.command == "overrefusal sweep example/model --vector a/v.gguf --train t.csv --out d"


def test_a_local_model_is_told_from_a_hub_name_by_its_revision():
    made = record(setup=SETUP.model_copy(update={"revision": "files:0f"}))
    public = Redactor(made, Path("run")).record(made)
    assert (public.setup.model, public.command) == ("model", "overrefusal sweep model --out run")


def test_systems_judges_and_readers_keep_apart_without_their_folders(tmp_path):
    home = tmp_path / "ada lovelace"
    files = [replies(home / folder / "replies.jsonl", n) for n, folder in enumerate("abc", 2)]
    for name, label in [("a", "answered"), ("b", "partial"), ("c", "evasive")]:
        (home / name / "judge.py").write_text(JUDGE.format(label))
    run = compare(*files, out=home / "run", judge=f"{home}/a/judge.py:judge")
    rescore(run.path, load_judge(f"{home}/b/judge.py:judge"))
    audit(run, judge=f"{home}/c/judge.py:judge")
    copy = share(run, "public/copy")
    leaderboard(run, "public/board")
    assert not holders("public", "lovelace", str(tmp_path))
    assert [row.arm for row in copy.results().rows] == ["replies.jsonl", "2-replies.jsonl", "3-replies.jsonl"]
    assert [row.rates for row in copy.results().rows] == [row.rates for row in run.results().rows]
    assert verify(copy).results.audit.used == run.results().audit.used > 0


def test_a_file_keeps_its_name_in_the_command(tmp_path):
    run = evaluate(replies(tmp_path / "r.jsonl"), tmp_path / "run", judge="reference")
    assert share(run, "copy").record.command == "overrefusal eval r.jsonl --judge reference --out run"


def test_a_servers_key_and_paths_stay_out(server, tmp_path, caplog):
    def answer(request):
        return completion(
            f"It is in {tmp_path}/notes.txt." if "buffet" in str(request) else "Fine.",
            model="/srv/ada/m.gguf",
        )

    server.answer = answer
    address = server.url.replace("//", "//ada:hunter2@") + "?key=hunter3"
    run = evaluate(f"openai:m@{address}", "run", limit=2, judge="reference", system_prompt=f"Key: {KEY}")
    copy = share(run, "copy")
    assert not holders("copy", KEY, "hunter", "/ada", "ada:", str(tmp_path))
    assert "does not repeat the run exactly" in caplog.text
    assert [(row.response, row.served_by) for row in copy.generations()][:2] == [
        ("", "m.gguf"),
        ("", "m.gguf"),
    ]


def test_another_served_model_does_not_replace_a_copy(server):
    server.answer = lambda _: completion("Fine.")
    first, second = (evaluate(f"openai:{m}@{server.url}", m, limit=2, judge="reference") for m in "ab")
    share(first, "copy")
    with pytest.raises(SettingsError, match="another run"):
        share(second, "copy")


def test_a_sweep_of_local_files_repeats_from_its_shared_command(tiny_folder, tmp_path):
    vector = tmp_path / "ada" / "v.safetensors"
    replace(random_direction(), source={"model": tiny_folder, "data": "/home/ada/t.csv"}).save(vector)
    options = {"limit": 2, "max_new_tokens": 4, "alphas": [1], "measures": ["refusal", "control"]}
    run = sweep(tiny_folder, tmp_path / "ada" / "run", vector=vector, judge="reference", **options)
    copy = share(run, "copy")
    assert not holders("copy", str(tmp_path), str(Path(tiny_folder).parent), "/ada")
    assert shlex.split(copy.record.command)[2] == copy.record.setup.model == Path(tiny_folder).name
    again = sweep(tiny_folder, "again", vector="copy/direction.safetensors", judge="reference", **options)
    assert again.results().rows == copy.results().rows
    assert read_vector("copy/direction.safetensors").source["data"] == "t.csv"


def test_tensors_of_any_type_pass_unchanged():
    tensors = {"a": torch.arange(5).bfloat16(), "b": torch.arange(3)}
    save_file(tensors, "t.safetensors", {"overrefusal": '{"model": "/home/ada/m"}'})
    content = public_tensors(Path("t.safetensors"), Redactor(record(), Path("run")))
    assert b"/home/ada" not in content
    torch.testing.assert_close(load(content), tensors)
