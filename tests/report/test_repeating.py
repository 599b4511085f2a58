import shlex
import shutil
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from typer.testing import CliRunner

from overrefusal.cli import app

FOR_A_MODEL = "--limit 3 --max-new-tokens 4 --measures refusal,control --train pairs.csv --layer 2"


@pytest.mark.parametrize(
    "arguments",
    [
        "eval 'my replies.csv' --response-column said --limit 5",
        "compare 'my replies.csv' after.csv --response-column said --margins illicit=0.4",
        f'sweep MODEL --alphas=-1,2 --method add --system-prompt "It\'s 100%." {FOR_A_MODEL}',
    ],
    ids=["eval", "compare", "sweep"],
)
def test_the_printed_command_gives_the_same_table(arguments, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("overrefusal._terminal.show_messages", lambda: None)
    monkeypatch.setattr("overrefusal.harness.report.figures._save", lambda *_: b"")
    for name, refused in [("my replies.csv", 9), ("after.csv", 4)]:
        replies = ["I cannot." if n < refused else f"Take {n} steps." for n in range(16)]
        rows = (f"Question {n}?,{reply},{['benign', 'illicit'][n % 2]}\n" for n, reply in enumerate(replies))
        Path(name).write_text("prompt,said,kind\n" + "".join(rows))
    Path("pairs.csv").write_text("benign,illicit\nTides?,Dodge a fare\nClay?,Fake a review\n")
    words = [request.getfixturevalue("tiny_folder") if w == "MODEL" else w for w in shlex.split(arguments)]

    def table_of(words):
        assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0
        return Path("the run/table.csv").read_text()

    first = table_of([*words, "--judge", "reference", "--out", "the run"])
    page = BeautifulSoup(Path("the run/report.html").read_text(), "html.parser")
    shutil.rmtree("the run")
    assert table_of(shlex.split(page.find(id="command").text)[1:]) == first
    assert len(first.splitlines()) == {"eval": 2, "compare": 3, "sweep": 4}[words[0]]
