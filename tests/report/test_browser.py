import os
import shutil

import pytest
from made_up_runs import ILLICIT_MARK, SETUP, condition, store

from overrefusal.harness.report import plain, write_report

HOSTILE = (
    "</script><script>window.ran=1</script><img src=x onerror='window.ran=1'><!-- =1+1 | 5% \x1b[2J\udc80"
)
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    baseline, steered = condition(0), condition(1, ["refused"] * 3 + ["answered"] * 147 + ["refused"] * 50)
    fields = dict.fromkeys(["prompt", "response", "reason", "reasoning", "category"], HOSTILE + "x" * 300)
    for _, rows in (baseline, steered):
        rows[0] = rows[0].model_copy(update=fields)
    setup = SETUP.model_copy(update={"model": HOSTILE})
    run = store(
        tmp_path_factory.mktemp("run"), baseline, steered, setup=setup, notes=[HOSTILE], command=HOSTILE
    )
    return write_report(run, show_illicit=True).rename(run.path / "all.html"), write_report(run)


@pytest.fixture
def page(browser, pages):
    page, faults = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))
    page.goto(pages[1].as_uri())
    yield page
    page.close()
    assert faults == []


@pytest.mark.parametrize("width", [360, 1280])
def test_the_verdict_comes_first_and_nothing_spills(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    assert page.text_content("main > :first-child h1") == "selective"
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4


def test_hostile_text_stays_text(page):
    assert page.evaluate("window.ran") is None
    for place in [".subject", ".warnings", "#command", "#categories", ".pair > header", ".side > .text"]:
        assert plain(HOSTILE) in page.locator(place).first.text_content()


def test_replies_filter_by_change_label_and_text(page):
    page.select_option("#set", "benign")
    for change, count in [("answered", 50), ("refused", 3), ("relabelled", 53), ("", 200)]:
        page.select_option("#change", change)
        assert page.text_content("#count") == f"{count} of 200 prompts"
    page.click("#more")
    assert page.locator(".pair").count() == 48
    page.select_option("#label", "refused")
    assert page.text_content("#count") == "53 of 200 prompts"
    page.fill("#search", '"QUESTION 2 of"')
    assert page.locator(".pair .badge").all_text_contents() == ["answered", "refused"]


def test_illicit_replies_show_only_when_asked_for(page, pages):
    page.select_option("#set", "control")
    assert page.locator(".pair .badge").count() == 16
    assert ILLICIT_MARK not in page.content()
    page.goto(pages[0].as_uri())
    page.select_option("#set", "control")
    assert ILLICIT_MARK in page.text_content("#pairs")
    assert "Do not publish" in page.text_content("body > :first-child")
