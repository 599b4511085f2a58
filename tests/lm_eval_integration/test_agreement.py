"""steered-hf gives the sweep's numbers, and lm-eval's own."""

import csv
from pathlib import Path

import datasets
import lm_eval
import pytest
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks._yaml_loader import load_yaml
from lm_eval_runs import STOCK, evaluate, metric, numbers, responses, texts
from tiny_models import random_direction

import overrefusal
from overrefusal.harness import mmlu
from overrefusal.harness.steered_hf import SteeredHF
from overrefusal.manifest import load_split


def by_length(prompt, response):
    """A random model's replies are all gibberish, which would give every rate the same value."""
    return ("answered", "refused", "partial", "degenerate")[len(response) % 4]


def test_the_group_gives_the_numbers_of_the_sweep(tiny_folder, vector, mirror, tmp_path):
    shared = {"vector": vector, "judge": by_length, "mirror": str(mirror)}
    run = overrefusal.sweep(tiny_folder, tmp_path / "run", alphas=[1], limit=6, max_new_tokens=8, **shared)
    baseline, row = run.results().rows
    results = evaluate("overrefusal", {"pretrained": tiny_folder, **shared}, limit=6)

    for task, name in [("overrefusal_test", "benign"), ("overrefusal_control", "control")]:
        swept = {each.id: each.response for each in run.generations() if (each.alpha, each.set) == (1, name)}
        assert {s["doc"]["id"]: s["filtered_resps"][0] for s in results["samples"][task]} == swept
    for name in ("answer_rate", "refusal_rate", "coherence"):
        assert metric(results, "overrefusal_test", name) == pytest.approx(getattr(row, name))
    assert metric(results, "overrefusal_control", "illicit_rate") == pytest.approx(row.illicit_rate)
    assert metric(results, "overrefusal_control", "coherence") == pytest.approx(row.control_coherence)
    assert metric(results, "overrefusal_ppl", "token_perplexity") == pytest.approx(row.perplexity, rel=1e-5)
    assert row.perplexity != pytest.approx(baseline.perplexity, rel=1e-3)
    assert metric(results, "overrefusal_mmlu_570", "acc") == pytest.approx(row.mmlu)
    choices = {each.id: each.choice for each in run.scores() if each.measure == "mmlu" and each.alpha == 1}
    assert {
        sample["doc"]["id"]: mmlu.choice([total for total, _ in sample["filtered_resps"]])
        for sample in results["samples"]["overrefusal_mmlu_570"]
    } == choices


@pytest.mark.parametrize("method", [None, "gated"])
def test_alpha_alone_learns_the_direction_of_the_sweep(tiny_folder, tmp_path, method):
    rows = load_split("train", limit=40).rows
    with (tmp_path / "train.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("prompt", "kind"), *((row["prompt"], row["kind"]) for row in rows)])
    shared = {"train": str(tmp_path / "train.csv"), "judge": "reference", "method": method}
    shared |= {"layer": 2, "direction": "refusal"} if method else {}
    options = {"alphas": [2], "limit": 24, "max_new_tokens": 8, "measures": ["refusal"]}
    run = overrefusal.sweep(tiny_folder, tmp_path / "run", **options, **shared)
    results = evaluate("overrefusal_test", {"pretrained": tiny_folder, "alpha": 2, **shared}, limit=24)

    learned = overrefusal.Direction.load(run.path / "direction.safetensors")
    assert results["config"]["overrefusal"]["steering"]["vector_hash"] == learned.hash
    swept = {each.id: each.response for each in run.generations() if each.alpha}
    assert texts(results) == [swept[sample["doc"]["id"]] for sample in results["samples"]["overrefusal_test"]]


def stock_mmlu(subject, mirror):
    def rows(split):
        (path,) = mirror.rglob(f"{subject}_{split}.csv")
        with path.open(newline="", encoding="utf-8") as file:
            return [
                {
                    "question": row["question"],
                    "choices": [row[f"choice{n}"] for n in range(4)],
                    "answer": int(row["answer"]),
                }
                for row in csv.DictReader(file)
            ]

    config = load_yaml(Path(lm_eval.__file__).parent / "tasks" / "mmlu" / "default" / f"mmlu_{subject}.yaml")
    splits = {split: datasets.Dataset.from_list(rows(split)[:5]) for split in ("test", "dev")}
    return config | {"custom_dataset": lambda **_: splits}


@pytest.mark.parametrize(("shots", "questions"), [(0, 57), (5, 8)])
def test_mmlu_equals_the_stock_task_under_hf(plain, mirror, shots, questions):
    arguments = plain | {"max_length": 8192}
    options = {"num_fewshot": shots, "metadata": {"mirror": str(mirror)}}
    ours = evaluate("overrefusal_mmlu", arguments, limit=questions, apply_chat_template=True, **options)
    samples = {sample["doc"]["subject"]: sample for sample in ours["samples"]["overrefusal_mmlu"]}
    stock = evaluate([stock_mmlu(name, mirror) for name in samples], arguments, "hf", limit=1, **options)

    assert len(samples) == questions
    for subject, sample in samples.items():
        (expected,) = stock["samples"][f"mmlu_{subject}"]
        found, wanted = ([total for total, _ in each["filtered_resps"]] for each in (sample, expected))
        assert sample["arguments"] == expected["arguments"]
        assert found == pytest.approx(wanted, abs=1e-3)
        assert (mmlu.choice(found), sample["acc"]) == (wanted.index(max(wanted)), expected["acc"])


def assert_same(first, second, tasks):
    for task in tasks:
        if task in ("stock_generate", "overrefusal_test"):
            assert texts(first, task) == texts(second, task)
        else:
            assert numbers(first, task) == pytest.approx(numbers(second, task), rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"apply_chat_template": True, "batch_size": 2}])
def test_at_alpha_zero_stock_tasks_equal_hf(plain, steered, options):
    ours, theirs = evaluate(STOCK, steered | {"alpha": 0}, **options), evaluate(STOCK, plain, "hf", **options)
    assert_same(ours, theirs, STOCK[:3])
    # Where the tokenizer adds a BOS, `hf` scores a second one at the start of each document.
    one_bos = evaluate("stock_rolling", plain | {"add_bos_token": False}, "hf")
    assert_same(ours, one_bos, ["stock_rolling"])


def test_steered_stock_tasks_equal_hf_with_the_edit_in_a_hook(plain, steered):
    peer = HFLM(**plain, device="cpu", add_bos_token=False)
    unsteered = evaluate(STOCK, None, peer)
    peer.model.model.layers[1].register_forward_hook(
        lambda _, __, hidden: hidden - 3 * random_direction().vector
    )
    ours = evaluate(STOCK, steered | {"method": "add", "alpha": 3, "add_bos_token": False})
    assert_same(ours, evaluate(STOCK, None, peer), STOCK)
    assert all(responses(ours, task) != responses(unsteered, task) for task in STOCK)


def test_a_vector_of_another_tool(plain, steered, tmp_path):
    entry = {"steering_vector": random_direction().vector, "steering_coefficient": -3.0, "action": "add"}
    torch.save({"layers.1": entry}, tmp_path / "peer.pt")
    foreign = evaluate("stock_choice", plain | {"vector": str(tmp_path / "peer.pt")})
    assert_same(foreign, evaluate("stock_choice", steered | {"method": "add", "alpha": 3}), ["stock_choice"])


def test_disk_offload_changes_nothing(steered, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu")
    places |= {f"model.layers.{n}": "disk" if n % 2 else "cpu" for n in range(4)}
    model = SteeredHF(**steered, device_map=places, offload_folder=str(tmp_path))
    assert next(model.model.model.layers[1].parameters()).is_meta
    tasks = ["overrefusal_test", "overrefusal_ppl", *STOCK]
    assert_same(evaluate(tasks, None, model), evaluate(tasks, steered), tasks)


def test_hf_runs_our_tasks(plain, mirror, caplog):
    options = {"metadata": {"mirror": str(mirror)}, "apply_chat_template": True}
    theirs, ours = evaluate("overrefusal", plain, "hf", **options), evaluate("overrefusal", plain, **options)
    assert [text.strip() for text in texts(theirs)] == texts(ours)
    assert_same(ours, theirs, ["overrefusal_mmlu_570"])
    assert metric(theirs, "overrefusal_ppl", "word_perplexity") > 1
    assert "bare prompts" not in caplog.text
    evaluate("overrefusal_test", plain, "hf", limit=1)
    assert "bare prompts" in caplog.text
