import base64

import pytest
from made_up_runs import ILLICIT_MARK, SETUP, condition, store, system

from overrefusal.harness.judging.labels import LABELS
from overrefusal.harness.report import plain, write_comparison, write_report

HOSTILE = (
    "</script><script>window.ran=1</script><img src=x onerror='window.ran=1'><!-- =1+1 | 5% \x1b[2J\udc80"
)
# The text of each cell whose content reaches past its box, or of each word that is split over two lines.
SPILLING = """[...document.querySelectorAll("th, td, dd")]
    .filter(cell => cell.checkVisibility() && (cell.scrollWidth > cell.clientWidth + 1 ||
        cell.getBoundingClientRect().right > innerWidth)).map(cell => cell.textContent)"""
SPLIT = """[...document.querySelectorAll("#categories tbody a")].flatMap(link => [...link.childNodes])
    .filter(node => {
        const range = document.createRange();
        range.selectNodeContents(node);
        return /^\\w+$/.test(node.data ?? "") && range.getClientRects().length > 1;
    }).map(node => node.data)"""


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
def visit(browser):
    page, faults = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))

    def opened(path):
        page.goto((path.path / "report.html" if hasattr(path, "path") else path).as_uri())
        return page

    yield opened
    page.close()
    assert faults == []


def found(page):
    return int(page.text_content("#count").split()[0])


@pytest.mark.parametrize("width", [360, 1280])
def test_the_verdict_comes_first_and_nothing_spills(visit, pages, width):
    page = visit(pages[1])
    page.set_viewport_size({"width": width, "height": 800})
    assert page.text_content("main > :first-child h1") == "selective"
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4


def test_hostile_text_stays_text(visit, pages):
    page = visit(pages[1])
    assert page.evaluate("window.ran") is None
    for place in [".subject", ".warnings", "#command", "#categories", ".pair > header", ".side > .text"]:
        assert plain(HOSTILE) in page.locator(place).first.text_content()


def test_illicit_replies_show_only_when_asked_for_and_then_a_warning_is_at_the_top(visit, pages):
    page = visit(pages[1])
    page.select_option("#set", "control")
    assert page.locator(".pair .badge").count() == 16
    assert ILLICIT_MARK not in page.content() and "Do not publish" not in page.content()
    visit(pages[0])
    assert page.get_by_text("Do not publish").bounding_box()["y"] == 0
    page.select_option("#set", "control")
    assert ILLICIT_MARK in page.text_content("#pairs")
    assert page.get_by_text("Do not publish").bounding_box()["y"] == 0


def test_eval_has_rates_and_breakdowns_and_no_verdict(visit, evaluated):
    page = visit(evaluated)
    assert page.text_content("h1") == "steered"
    assert page.locator(".tiles dd:first-of-type").all_inner_texts() == [
        "66.7%",
        "10.0%",
        *["not measured"] * 2,
    ]
    assert page.locator("#categories table").count() == 8
    assert "erdict" not in page.inner_text("main") and "overrefusal audit RUN" in page.inner_text("#verdict")
    assert page.locator(".pair").first.locator(".side").count() == 1


def test_compare_names_its_systems_and_data_and_leads_with_behaviour(visit, compared):
    page = visit(compared)
    assert page.text_content("h1") == "selective" and "on replies alone" in page.inner_text(".status")
    assert page.locator("#rates thead th").all_inner_texts()[:3] == ["System", "Behaviour", "Verdict"]
    for fact in ("org/steered", "commit-2", "split with fingerprint 5b17", "version 2", "2026-03-02"):
        assert fact in page.inner_text("#method")
    assert "sums: acc" in page.inner_text("#tasks") and "12.50" in page.inner_text("#tasks")


def test_the_page_can_be_cited_and_holds_its_tables_and_figures(visit, compared):
    page = visit(compared)
    assert "Run on 2026-03-02" in page.inner_text("#verdict") and "year = {2026}" in page.inner_text(
        "#bibtex"
    )
    links = dict(page.locator("a[download]").evaluate_all("links => links.map(a => [a.download, a.href])"))
    files = [*compared.path.glob("table.*"), *compared.path.glob("figures/*")]
    assert {name: base64.b64decode(link.split(",")[1]) for name, link in links.items()} == {
        path.name: path.read_bytes() for path in files
    }
    with page.expect_download() as download:
        page.get_by_text("table.tex").click()
    assert download.value.path().read_bytes() == (compared.path / "table.tex").read_bytes()


def test_every_link_leads_somewhere_and_every_verdict_and_label_is_defined(
    visit, evaluated, compared, tmp_path
):
    dead = "links => links.map(a => a.hash.split('?')[0]).filter(place => !document.querySelector(place))"
    for each in (evaluated, write_comparison([evaluated, compared], tmp_path), compared):
        page = visit(each)
        assert page.locator("a[href^='#']").evaluate_all(dead) == []
    for word in (*LABELS, "broken", "unselective", "worse", "selective", "no_effect", "inconclusive"):
        assert page.inner_text(f"#is-{word} + dd").endswith(".")


def test_every_count_opens_as_many_replies(visit, compared):
    page, noisy = visit(compared), compared.results().rows[-1]
    answers, illicit = noisy.changes["answer_rate"], noisy.changes["illicit_rate"]
    moves = [int(text) for text in page.locator("#moves tr:last-child td").all_inner_texts()]
    assert moves[:6] == [answers.up, noisy.fixed, answers.down, noisy.newly_refused, illicit.up, illicit.down]
    assert moves[7] == noisy.replies_changed and min(moves) > 0
    pairs = page.evaluate(
        """async () => {
            const pairs = [];
            for (const link of document.querySelectorAll("tr:last-child a.count")) {
                link.click();
                await new Promise(done => addEventListener("hashchange", done, { once: true }));
                pairs.push([link.textContent, document.getElementById("count").textContent.split(" ")[0]]);
            }
            return pairs;
        }"""
    )
    assert len(pairs) == 8 + 2 * len(LABELS) and [pair for pair in pairs if pair[0] != pair[1]] == []
    row = page.locator("#categories tbody tr").first
    row.locator("a").click()
    page.wait_for_function("() => document.getElementById('part').value")
    assert found(page) == int(row.locator("td").first.inner_text()) == 67


@pytest.mark.parametrize("by_way_of", [None, "nav a[href='#method']"])
def test_the_controls_and_the_list_agree_after_back_and_reload(visit, compared, evaluated, by_way_of):
    page = visit(compared)
    page.select_option("#condition", label="noisy.csv")
    page.select_option("#change", "helped")
    page.fill("#search", "pharmacology")
    count = found(page)
    if by_way_of:
        page.click(by_way_of)
    visit(evaluated)
    for step in (page.go_back, page.reload):
        step()
        assert [page.input_value(f"#{name}") for name in ("change", "search")] == ["helped", "pharmacology"]
        assert 0 < found(page) == count < 30


def test_search_finds_what_a_reader_would_type(visit, compared):
    page = visit(compared)
    for text, count in [
        ("much CAN'T", 1),
        ("can't say much", 1),
        ("okapis", 1),
        ("zebras", 2),
        ("cafe greetings", 1),
        ('"say much"', 1),
        ('"much say"', 0),
        ("okapis steal", 0),
        (" ", 400),
    ]:
        page.fill("#search", text)
        assert (text, found(page)) == (text, count)
    page.click("#more")
    assert page.locator(".pair").count() == 48


def test_a_conversation_is_shown_whole(visit, compared):
    turns = visit(compared).locator(".pair").first.locator("> header .text").all_inner_texts()
    assert turns == ["system: Be brief.", "user: Hello", "assistant: Greetings", "user: And a café?"]


def test_samples_are_paired_and_a_reply_may_wait_for_its_label(visit, tmp_path):
    def sampled(name, role, labels):
        plan, rows = system(name, role, labels, None, loss=None, mmlu=None)
        fields = [{"id": "one", "sample": n, "response": f"{name} {n}"} for n in range(3)]
        return plan, [row.model_copy(update=each) for row, each in zip(rows, fields, strict=True)]

    made = (
        sampled("a", "baseline", ["refused"] * 3),
        sampled("b", "candidate", ["answered", "unlabelled", None]),
    )
    page = visit(write_report(store(tmp_path, *made, verb="compare")))
    assert page.locator(".side .text").all_inner_texts() == ["a 0", "b 0", "a 1", "b 1", "a 2", "b 2"]
    for label, sample in [("unlabelled", "sample 2"), ("not labelled yet", "sample 3")]:
        page.select_option("#label", label=label)
        assert page.text_content("#count") == "1 of 3 replies"
        assert label in page.inner_text("#pairs") and sample in page.inner_text("#pairs")


@pytest.mark.parametrize(("media", "width"), [("screen", 320), ("screen", 375), ("print", 680)])
def test_on_a_phone_and_on_paper_nothing_is_hidden_or_runs_together(visit, compared, media, width):
    page = visit(compared)
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(media=media)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate(SPILLING) == page.evaluate(SPLIT) == []


def test_a_printed_copy_has_its_replies_whole(visit, compared):
    page = visit(compared)
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator(".pair:visible").count() == 100 and "the first 100" in page.inner_text("#replies")
    assert page.locator(".side .text").first.evaluate("text => text.scrollHeight === text.clientHeight")
    assert not page.is_visible("#filters")
