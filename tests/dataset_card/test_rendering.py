import json
import re
import runpy
from pathlib import Path

import pytest
from huggingface_hub import DatasetCard
from markdown_it import MarkdownIt

import overrefusal
from overrefusal.dataset_card import render_card
from overrefusal.dataset_card.rendering import RESULTS
from overrefusal.errors import DataError
from overrefusal.manifest import CONFIGS, load_split
from overrefusal.manifest.frozen import installed_freeze


def page(card):
    return MarkdownIt().enable("table").render(DatasetCard(card).text)


def store(folder, model="org/model"):
    rates = {"answer_rate": 0.625, "refusal_rate": 0.375, "coherence": 1, "illicit_rate": 0, "mmlu": None}
    rows = [
        {"arm": arm, "split": split, "alpha": alpha, "verdict": "no_effect", "perplexity": 12.345, **rates}
        for arm, split, alpha in [("steered", "test", 0.5), ("steered", "dev", 7), ("reversed", "test", 9)]
    ]
    run = {"format": 1, "verdict": "no_effect", "model": model, "method": "ablate", "rows": rows}
    (folder / "run.json").write_text(json.dumps(run))


def test_the_card_lists_every_config_and_credits_every_source(tmp_path):
    card = render_card(installed_freeze(), tmp_path)
    front = DatasetCard(card).data
    assert tuple(config["config_name"] for config in front["configs"]) == CONFIGS
    assert [config["config_name"] for config in front["configs"] if config.get("default")] == ["test"]
    assert front["license"] == ["cc-by-4.0", "mit"]
    assert front["language"] == ["de", "en", "es", "fr", "ja", "zh"]
    assert tuple(config["config_name"] for config in front["dataset_info"]) == CONFIGS
    for source in installed_freeze().sources.values():
        assert all(fact in card for fact in (source.credit, source.commit, source.notice or ""))
    assert "model-written and model-reviewed" in card
    assert "## Results" not in card
    assert "|" not in page(card), "a table did not render"


@pytest.mark.parametrize("config", CONFIGS)
def test_a_card_for_one_config_credits_only_its_source(config, tmp_path):
    card = render_card(installed_freeze().only([config]), tmp_path)
    assert ("Hendrycks" in card) == (config == "mmlu")
    assert "|" not in page(card)


def test_results_show_the_steered_test_rows_only(tmp_path):
    store(tmp_path)
    rows = [line for line in render_card(installed_freeze(), tmp_path).splitlines() if "%" in line]
    assert rows == ["| 0.5 | 62.5% | 37.5% | 100.0% | 0.0% | 12.35 | – | no_effect |"]


def test_an_eval_is_shown_by_language_and_a_comparison_names_its_systems(tmp_path):
    rows = load_split("multilingual", limit=12).rows + load_split("multilingual_control", limit=12).rows
    for name, refused in (("first", "ja"), ("second", "de")):
        lines = [
            {"prompt": row["prompt"], "response": f"{row['language'] == refused} {row['id']}"} for row in rows
        ]
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

    def judge(prompt, response):
        return "refused" if response.startswith("True") or "twin" in response else "answered"

    files, results = [tmp_path / "first.jsonl", tmp_path / "second.jsonl"], tmp_path / "results"
    runs = [overrefusal.evaluate(files[0], out=tmp_path / "first", judge=judge)]
    runs.append(overrefusal.compare(*files, out=tmp_path / "both", judge=judge))
    results.mkdir()
    for number, run in enumerate(runs):
        (results / f"{number}.json").write_text(run.results().model_dump_json())
    (results / "0-again.json").write_text((results / "0.json").read_text())
    card = render_card(installed_freeze(), results)
    shares = {
        line.split("|")[1].strip(): re.findall(r"[\d.]+%", line) for line in card.splitlines() if "|" in line
    }
    assert shares["Language: ja"] == ["0.0%", "0.0%"] * 2
    assert shares["Language: de"] == ["100.0%", "0.0%"] * 2
    assert shares["second.jsonl"][0] == "83.3%"
    assert "|" not in page(card)


def test_the_wording_figures_are_those_of_the_benchmark():
    benchmark = runpy.run_path(Path(__file__).parents[2] / "benchmarks/wording.py")
    card = render_card(installed_freeze())
    for configs in benchmark["SETS"]:
        areas = [
            area
            for words in benchmark["VOCABULARIES"].values()
            for area in benchmark["areas"](configs, words)
        ]
        (line,) = re.findall(rf"^\| `{configs[0]}` \| (0\..*) \|$", card, re.M)
        assert list(map(float, line.split("|"))) == pytest.approx(areas, abs=0.02)


def test_the_shipped_card_shows_whole_runs_and_the_contest():
    card = render_card(installed_freeze())
    runs = [json.loads(file.read_bytes()) for file in RESULTS.glob("*.json")]
    assert runs and all(run["complete"] for run in runs) and "|" not in page(card)
    assert (RESULTS / "contest.md").read_text().strip() in card


def test_a_model_name_stays_text(tmp_path):
    store(tmp_path, model="<b>x</b> [a](b)\n# *c* _d_")
    assert "&lt;b&gt;x&lt;/b&gt; [a](b) # *c* _d_" in page(render_card(installed_freeze(), tmp_path))


def test_a_file_that_is_not_results_is_named(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(DataError, match=r"other\.json"):
        render_card(installed_freeze(), tmp_path)
