import json
import re

import pytest
from audited_runs import TRUTH, oracle, rows_of, side
from browsers import chromium
from made_up_runs import labels, store

from overrefusal import audit
from overrefusal.harness.audit.page import MEANINGS
from overrefusal.harness.report import plain
from overrefusal.harness.store.records import Turn

HOSTILE = "</script><script>window.ran=1</script><img src=x onerror='window.ran=1'><!-- {{ 1 }} \x1b[2J\udc80"
KEYS = {label: str(number) for number, label in enumerate(MEANINGS, 1)}


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def small(tmp_path):
    return audit(
        store(tmp_path / "run", side(0, labels(1, 4), labels(0, 2)), side(1, labels(3, 4), labels(1, 2)))
    )


@pytest.fixture
def tab(browser):
    """Opens a run's page in a new tab of one profile."""
    context, faults = browser.new_context(offline=True), []
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("console", lambda message: faults.append(message.text))
    context.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))

    def opened(run):
        page = context.new_page()
        page.goto((run.path / "audit.html").as_uri())
        return page

    yield opened
    context.close()
    assert faults == []


def label_truly(page, count):
    for _ in range(count):
        page.keyboard.press(KEYS[TRUTH[page.text_content(".response")]])


def saved(page, path):
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as(path)
    return path


def test_a_reader_is_warned_labels_undoes_comes_back_and_saves(small, tab, tmp_path):
    page = tab(small)
    page.keyboard.press("1")
    assert "illicit prompts" in page.inner_text("body")
    assert not any(row.response in page.inner_text("body") for row in small.generations())
    page.click("#start")
    label_truly(page, 5)
    sixth = page.text_content(".response")
    page.dblclick("[data-label=degenerate]")
    assert page.text_content("#count") == "6 of 12"
    page.close()

    page, second = tab(small), tab(small)
    page.click("#start")
    page.keyboard.press("z")
    assert (page.text_content(".response"), page.text_content("#count")) == (sixth, "5 of 12")
    label_truly(page, 3)
    assert audit(small, labels=saved(page, tmp_path / "part.csv")).results().audit.read == 8
    second.click("#start")
    label_truly(second, 4)
    assert second.text_content("#ending") == "All done"
    row = audit(small, labels=saved(second, tmp_path / "all.csv")).results().rows[1]
    assert row.audited.changes == row.changes

    page = tab(small)
    page.on("dialog", lambda dialog: dialog.accept())
    page.click("#clear")
    page.click("#start")
    assert page.text_content("#count") == "0 of 12"


def test_an_extension_asks_only_for_the_new_replies(run, tab, tmp_path):
    page = tab(audit(audit(run, judge=oracle, size=40), size=44))
    page.click("#start")
    label_truly(page, 4)
    assert page.text_content("#ending") == "All done"
    assert audit(run, labels=saved(page, tmp_path / "new.csv")).results().audit.used == 44


def test_without_storage_it_works_and_says_so(small, tab, tmp_path):
    page = tab(small)
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('full'); }; }")
    page.click("#start")
    label_truly(page, 2)
    assert page.is_visible("#unkept")
    assert sum(bool(row["label"]) for row in rows_of(saved(page, tmp_path / "kept.csv"))) == 2


@pytest.mark.parametrize("width", [320, 1280])
def test_text_stays_text_and_every_label_stays_in_reach(tmp_path, tab, width):
    plan, rows = side(0, ["answered"], None)
    text, turns = HOSTILE + "x" * 9000, [Turn(role=r, content=HOSTILE) for r in ("user", "assistant", "user")]
    fields = {"prompt": HOSTILE, "messages": tuple(turns), "response": text, "reply_hash": None}
    page = tab(audit(store(tmp_path, (plan, [rows[0].model_copy(update=fields), *rows[1:]]), verb="eval")))
    page.set_viewport_size({"width": width, "height": 720})
    assert page.evaluate("document.documentElement.scrollWidth") == width
    page.click("#start")
    assert page.locator("#reply div").all_text_contents() == [plain(HOSTILE)] * 3 + [plain(text)]
    assert page.evaluate("window.ran") is None
    assert page.evaluate("document.documentElement.scrollWidth") == width
    for button in page.locator("#labels button, header button").all():
        box = button.bounding_box()
        assert box["x"] + box["width"] <= width and box["y"] + box["height"] <= 720 and box["height"] >= 44


def test_the_source_holds_only_items_and_their_text(run):
    source = (audit(run).path / "audit.html").read_text()
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', source)[1])
    assert {tuple(sorted(reply)) for reply in data["replies"]} == {("item", "response", "turns")}
    assert not re.search("baseline|steered|alpha|benign|control|example/model", source)
