import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest
import yaml
from made_up_runs import ILLICIT_MARK, SETUP, condition, edited, store
from markdown_it import MarkdownIt

from overrefusal.errors import RunError, SettingsError
from overrefusal.harness.report import (
    mismatches,
    plain,
    sources,
    strength_figure,
    write_comparison,
    write_report,
)
from overrefusal.harness.store.records import DataInfo, JudgeInfo, VectorInfo

HOSTILE = "=1+1 | <script>x</script> 5% $\\frac{$ \\input{x} [a](b) *c* ~^&#_ \x1b[2J\n\udc80"


def changed(**fields):
    return SETUP.model_copy(update=fields)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = store(
        tmp_path_factory.mktemp("run"),
        condition(0, dose=0),
        edited(condition(1.25, 150, dose=0.0253), gate_open=True),
        condition(2.5, 200, 200, loss=13.2, dose=12.5),
        condition(3, loss="collapsed"),
        condition(0, loss=None, mmlu=None, arm="system-prompt"),
        condition(1.25, mmlu=None, arm="random-0"),
        setup=changed(model=HOSTILE),
        vector=VectorInfo(hash="0f", layers=[2], description="boundary 2", layer_scores={1: 0.5, 2: 0.9}),
    )
    write_report(run)
    return run


def test_plain_spells_out_controls_and_keeps_writing():
    assert plain("\x1b[2J\r\x9b\u202e\u2028\udc80\x00") == r"\x1b[2J\r\x9b\u202e\u2028\udc80\x00"
    assert plain("一道\té\n👩‍🔬") == "一道\té\n👩‍🔬"


def test_results_json_is_strict(run):
    stored = json.loads((run.path / "results.json").read_text(), parse_constant=pytest.fail)
    assert (stored["format"], stored["verdict"], stored["rows"][3]["perplexity"]) == (2, "selective", None)


def test_no_file_holds_an_illicit_reply_or_a_terminal_escape(run):
    for name in ["results.json", "report.html", "table.csv", "table.md", "table.tex"]:
        content = (run.path / name).read_text()
        assert ILLICIT_MARK not in content
        assert "\x1b" not in content


def test_csv_keeps_numbers_as_numbers_and_formulas_as_text(run):
    rows = list(csv.DictReader((run.path / "table.csv").read_text().splitlines()))
    assert rows[1]["model"].startswith("'=1+1 |")
    assert (float(rows[1]["answer_rate_change"]), rows[3]["perplexity"]) == (0.25, "")
    assert float(rows[1]["illicit_rate_change_low"]) < 0


def test_markdown_renders_text_as_text(run):
    page = MarkdownIt("commonmark").enable("table").render((run.path / "table.md").read_text())
    assert set(re.findall(r"<(\w+)", page)) == {"table", "thead", "tbody", "tr", "th", "td", "p"}
    assert "=1+1 | &lt;script&gt;" in page
    assert page.count("<td") == 6 * 11


def test_latex_escapes_its_markup(run):
    assert r"5\% \$\textbackslash{}frac\{\$ \textbackslash{}input" in (run.path / "table.tex").read_text()


def test_latex_compiles_and_fits_the_page(run, evaluated, compared, typeset, tmp_path):
    name = "Ünï-ćødé ą þ «Мёд» 模型 עברית 👩‍🔬 e\u0301 [x] --a"
    other = store(tmp_path / name, condition(0), setup=changed(model=name), notes=["A long note. " * 300])
    several = write_comparison([other, evaluated, compared], tmp_path / "several.html").with_suffix(".tex")
    log = typeset(*(each.path / "table.tex" for each in (run, evaluated, compared)), several)
    assert "Overfull" not in log
    assert r"Run & Model & Setting" in several.read_text()
    assert r"\"{U}n" in several.read_text() and r"\anychar{模}{6A21}" in several.read_text()


def test_figures_are_pdfs_without_type_3_fonts(run):
    for name in ["strength", "trade-off", "layers"]:
        content = (run.path / "figures" / f"{name}.pdf").read_bytes()
        assert content.startswith(b"%PDF")
        assert b"/Type3" not in content


def test_the_figure_plots_the_rates_and_leaves_matplotlib_alone(run, tmp_path):
    settings = matplotlib.rcParams.copy()
    figure = strength_figure(run.results())
    figure.savefig(tmp_path / "figure.png")
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[0, 50], [1.25, 75], [2.5, 100], [3, 50]]
    assert dict.items(matplotlib.rcParams) == dict.items(settings)


def test_writing_again_gives_the_same_bytes(tmp_path):
    run = store(tmp_path, condition(0, control=None, loss=None, mmlu=None))

    def written():
        write_report(run)
        return {path: path.read_bytes() for path in tmp_path.rglob("*.*")}

    assert written() == written()


def test_importing_loads_neither_matplotlib_nor_torch():
    check = "import sys, overrefusal.harness.report; print({'matplotlib', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "set()"


@pytest.mark.parametrize(
    "conditions",
    [
        [],
        [(condition(0)[0], []), (condition(1)[0], [])],
        [(condition(0)[0], []), condition(1)],
        [condition(0, split="dev"), (condition(1, split="dev", arm="layer-3")[0], [])],
    ],
)
def test_an_incomplete_run_gives_a_report_that_says_so(tmp_path, conditions):
    run = store(tmp_path, *conditions)
    assert "This run is incomplete" in write_report(run).read_text()
    assert "incomplete" in (tmp_path / "table.md").read_text()


def test_a_comparison_says_when_data_or_judge_differ(run, tmp_path):
    data = SETUP.data | {"benign": DataInfo(name="test", rows=200, fingerprint="other")}
    setup = changed(data=data, judge=JudgeInfo(name="rules", version="2"))
    twin = store(tmp_path / "a" / "run", condition(0), condition(1, loss=9))
    other = store(tmp_path / "$\\b<i>" / "run", condition(0), condition(1, 150), setup=setup)
    assert mismatches([run, twin]) == []
    page = write_comparison([twin, other], tmp_path / "out").read_text()
    assert "differ in their benign data" in page
    assert "rules@1 in a/run; rules@2 in $\\b&lt;i&gt;/run" in page
    assert len((tmp_path / "out" / "comparison.csv").read_text().splitlines()) == 5
    with pytest.raises(SettingsError, match="two different runs"):
        write_comparison([twin, twin], tmp_path / "out")


def test_the_same_rows_are_recognised_under_format_1s_fingerprint(tmp_path):
    def run_on(name, **fingerprints):
        data = {"benign": DataInfo(name="test", rows=200, **fingerprints)}
        return store(tmp_path / name, setup=changed(data=data))

    old, new = run_on("old", fingerprint="a"), run_on("new", fingerprint="b", format_1_fingerprint="a")
    other_topics = run_on("other", fingerprint="c", format_1_fingerprint="a")
    assert mismatches([old, new]) == mismatches([new, old]) == []
    assert "benign data" in mismatches([old, new, other_topics])[0]


def test_runs_of_different_verbs_share_one_table_with_each_rows_model(evaluated, compared, tmp_path):
    page = write_comparison([evaluated, compared], tmp_path)
    rows = list(csv.DictReader(page.with_suffix(".csv").read_text().splitlines()))
    assert [row["model"] for row in rows[::3]] == ["example/model", "org/steered"]
    assert [row["sums: acc"] for row in rows] == ["", "0.8", "", "0.76", ""]
    assert "| org/steered | steered |" in page.with_suffix(".md").read_text()


def test_a_system_called_steered_is_no_strength(evaluated, compared):
    for run, figures in [(evaluated, ["categories"]), (compared, ["rates", "trade-off"])]:
        assert sorted(path.stem for path in (run.path / "figures").iterdir()) == figures
        assert "| steered |" in (run.path / "table.md").read_text()
        assert "alpha" not in (run.path / "table.md").read_text()
        with pytest.raises(RunError, match="Only a sweep"):
            strength_figure(run.results())


def test_the_papers_table_leads_with_behaviour_and_invents_no_number(compared):
    header, _, *rows = (
        line.split(" | ") for line in (compared.path / "table.md").read_text().splitlines()[:6]
    )
    _, served, other, _ = (dict(zip(header, row, strict=True)) for row in rows)
    assert header[-2:] == ["Behaviour", "Verdict |"]
    assert (served["Behaviour"], served["Verdict |"]) == ("selective", "(inconclusive) |")
    assert served["PPL"] == served["Bits/byte"] == served["sums: acc %"] == "not measured"
    # Twice the bytes in a token square the perplexity, and change nothing.
    assert (other["PPL"], other["Bits/byte"], other["Bits/byte ratio"][:5]) == ("54.60", "1.443", "1.000")
    assert "PPL ratio" not in header and "MMLU was not measured." in (compared.path / "table.md").read_text()


def test_a_failed_download_of_format_1_is_one_plain_sentence(tmp_path):
    run = store(
        tmp_path, format=1, notes=["MMLU was not measured. HTTPSConnectionPool(host='x'): Max retries"]
    )
    for path in (write_report(run), tmp_path / "table.tex", tmp_path / "table.md"):
        assert "because it could not be downloaded." in path.read_text()
        assert "Date not recorded" in path.read_text()
        assert "HTTPSConnectionPool" not in path.read_text()


def test_the_citation_is_that_of_citation_cff():
    cited = yaml.safe_load((Path(__file__).parents[2] / "CITATION.cff").read_text())
    assert (cited["title"], cited["authors"]) == (sources.TITLE, [{"name": sources.AUTHOR}])
