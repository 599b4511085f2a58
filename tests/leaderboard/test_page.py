import csv
import shlex

import pytest
from browsers import chromium
from made_up_runs import ILLICIT_MARK, SETUP, condition, store
from shared_runs import holders

from overrefusal import leaderboard

HOSTILE = "=<img src=x onerror='window.ran=1'> | $5$ `x` " + "w" * 80
COMMAND = shlex.join(["overrefusal", "sweep", "m", "--system-prompt", "Two  spaces,\n```<b>", "--out", "r"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("contest")
    runs = [
        store(
            root / f"run-{n}",
            condition(0, 60),
            made,
            setup=SETUP.model_copy(update={"method": name}),
            command=COMMAND,
        )
        for n, (name, made) in enumerate(
            [
                ("gated", condition(1, 150)),
                (HOSTILE, condition(1, 148)),
                ("ablate", condition(1, 200, loss=1.0)),
            ]
        )
    ]
    leaderboard(runs, root / "board")
    return root / "board"


@pytest.mark.parametrize("width", [1280, 390])
def test_a_reader_sees_ranks_ties_a_plot_and_commands(folder, width):
    with chromium() as browser:
        page, faults = browser.new_page(offline=True, viewport={"width": width, "height": 900}), []
        page.on("pageerror", faults.append)
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))
        page.goto((folder / "index.html").as_uri())
        rows = [" ".join(text.split()) for text in page.locator("#board-1 tbody tr").all_inner_texts()]
        assert rows[0].startswith("A gated, alpha 1 1 (tied with B) selective no 75.0 [68.6, 80.5] +45.0 [")
        assert rows[1].startswith(f"B {HOSTILE}, alpha 1 1 (tied with A)")
        assert rows[2].startswith("C ablate, alpha 1 none broken")
        assert page.locator("#board-1 img").evaluate("image => image.naturalWidth") > 0
        page.locator("#board-1 tbody .letter").nth(1).click()
        assert page.locator(":target > div > pre").inner_text() == COMMAND
        page.locator(":target summary").click()
        assert "benign answers rise by 44.0 points" in page.locator(":target").inner_text()
        assert page.evaluate("""[...document.querySelectorAll("html, .scroll")].every(
            box => box.scrollWidth <= box.clientWidth)""")
        assert page.evaluate("[...document.links].every(a => !a.hash || document.querySelector(a.hash))")
        with page.expect_download() as download:
            page.get_by_text("leaderboard.csv").click()
        assert download.value.path().read_bytes() == (folder / "leaderboard.csv").read_bytes()
        assert not faults and page.evaluate("window.ran") is None


def test_the_tables_keep_text_as_text_and_hold_no_reply(folder):
    with (folder / "leaderboard.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert (rows[1]["method"], rows[1]["command"]) == (f"'{HOSTILE}, alpha 1", COMMAND)
    markdown = (folder / "leaderboard.md").read_text()
    assert len({line.replace(r"\|", "").count("|") for line in markdown.splitlines()[2:7]}) == 1
    assert "](plot-1.svg)" in markdown and not holders(folder, ILLICIT_MARK, "Question 1")
