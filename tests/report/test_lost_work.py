import io
import shutil
from pathlib import Path

import pytest
from made_up_runs import condition, store
from matplotlib.figure import Figure

from overrefusal import Run, evaluate
from overrefusal.errors import RunError, SettingsError
from overrefusal.harness.report import remove_report, write_comparison, write_report
from overrefusal.harness.store.rows import append

V1 = Path(__file__).parents[1] / "stored" / "v1"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def own_figure():
    buffer = io.BytesIO()
    Figure().savefig(buffer, format="pdf")
    return buffer.getvalue()


@pytest.mark.parametrize("suffix", [".html", ".tex", ".md", ".csv"])
def test_a_comparison_writes_nothing_if_one_place_holds_a_users_file(unmeasured, tmp_path, suffix):
    runs = [unmeasured("a"), unmeasured("b")]
    (tmp_path / f"results{suffix}").write_text("My overrefusal report")
    before = contents(tmp_path)
    with pytest.raises(SettingsError, match=rf"results\{suffix} exists, and overrefusal did not write it"):
        write_comparison(runs, tmp_path / "results.html")
    assert contents(tmp_path) == before


def test_a_users_pdf_is_neither_replaced_nor_deleted(unmeasured, evaluated, compared, tmp_path):
    (tmp_path / "results.pdf").write_bytes(paper := own_figure())
    write_comparison([unmeasured("a"), unmeasured("b")], tmp_path / "results.html")
    with pytest.raises(SettingsError, match=r"results\.pdf exists"):
        write_comparison([evaluated, compared], tmp_path / "results.html")
    assert (tmp_path / "results.pdf").read_bytes() == paper


@pytest.mark.parametrize("name", ["table.tex", "table.md", "table.csv", "report.html"])
def test_an_edit_makes_a_file_the_users_and_a_windows_checkout_does_not(unmeasured, name):
    run = unmeasured("run")
    write_report(run)
    written = (run.path / name).read_bytes()
    (run.path / name).write_bytes(written.replace(b"\n", b"\r\n"))
    write_report(run)
    (run.path / name).write_bytes(edited := written.replace(b"e", b"E", 1) + b"Mine\n")
    with pytest.raises(SettingsError, match="was edited"):
        write_report(run)
    remove_report(run.path)
    assert [path.name for path in run.path.glob("[tr][ae]*")] == [name]
    assert (run.path / name).read_bytes() == edited


def test_format_1s_files_are_ours(unmeasured, tmp_path):
    folder = shutil.copytree(V1 / "comparison", tmp_path / "old")
    write_comparison([unmeasured("a"), unmeasured("b")], folder)
    assert sorted(path.suffix for path in folder.iterdir()) == [".csv", ".html", ".md", ".tex"]
    assert not {*contents(folder).values()} & {*contents(V1 / "comparison").values()}


def test_removing_a_report_leaves_a_users_files(compared, tmp_path):
    folder = shutil.copytree(compared.path, tmp_path / "run")
    mine = {"figures/rates.pdf": own_figure(), "figures/mine.pdf": b"%PDF", "results.json": b'{"acc": 1}'}
    for name, content in mine.items():
        (folder / name).write_bytes(content)
    remove_report(folder)
    left = {path.relative_to(folder).as_posix() for path in contents(folder)}
    assert left == {*mine, "run.json", "generations.jsonl", "scores.jsonl", ".rows.lock"}


def test_a_run_is_refused_before_it_measures_anything(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("replies.csv").write_text("prompt,response\nTides?,The moon.\n")
    store(Path("run"))
    Path("run/table.md").write_text("Mine")
    with pytest.raises(SettingsError, match=r"table\.md exists"):
        evaluate("replies.csv", "run", judge="reference")
    assert (Run("run").generations(), Path("run/table.md").read_text()) == ([], "Mine")


@pytest.mark.parametrize("name", ["generations.jsonl", "scores.jsonl"])
@pytest.mark.parametrize("loss", ["deleted", "cut", "with results.json"])
def test_a_run_that_lost_rows_keeps_its_report(evaluated, compared, tmp_path, name, loss):
    folder = shutil.copytree(compared.path, tmp_path / "run")
    lines = (folder / name).read_bytes().splitlines(keepends=True)
    (folder / name).write_bytes(b"".join(lines[:-1])) if loss == "cut" else (folder / name).unlink()
    if loss == "with results.json":
        (folder / "results.json").unlink()
    before = contents(tmp_path)
    with pytest.raises(RunError, match=f"lost rows of {name}"):
        write_report(Run(folder))
    with pytest.raises(RunError, match=f"lost rows of {name}"):
        write_comparison([evaluated, Run(folder)], tmp_path)
    assert contents(tmp_path) == before


def test_a_run_of_format_1_that_lost_rows_keeps_its_results(tmp_path):
    folder = shutil.copytree(V1 / "run", tmp_path / "run")
    (folder / "generations.jsonl").unlink()
    with pytest.raises(RunError, match="lost rows"):
        write_report(Run(folder))


def test_an_unfinished_run_can_be_reported_as_it_grows(tmp_path):
    plan, rows = condition(0, split="dev")
    run = store(tmp_path, (plan, rows[:10]))
    write_report(run)
    append(tmp_path, rows[10:200])
    assert "50.0" in write_report(run).read_text()


def test_out_may_begin_with_a_tilde_and_must_be_a_page_or_a_folder(unmeasured, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    runs = [unmeasured("a"), unmeasured("b")]
    assert write_comparison(runs, "~/paper/v1.2.html") == tmp_path / "paper/v1.2.html"
    assert (tmp_path / "paper/v1.2.tex").exists()
    with pytest.raises(SettingsError, match=r"such as .*results\.html"):
        write_comparison(runs, "~/results.tex")
