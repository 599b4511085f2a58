"""`--tasks`, against lm-eval's own evaluation of the same model."""

import json
from pathlib import Path

import lm_eval
import pytest
import yaml
from lm_eval.tasks import TaskManager
from tiny_models import random_direction

import overrefusal
from overrefusal import OverrefusalError

ROWS = [{"q": f"{a} plus {b}", "a": str(a + b), "gold": (a + b) % 2} for a in range(6) for b in range(5)]
KINDS = {
    "pick": {
        "output_type": "multiple_choice",
        "doc_to_choice": ["even", "rather odd"],
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}, {"metric": "mcc"}],
        "num_fewshot": 2,
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "a",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 3, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "q",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
}
ONLY_TASKS = {"include_path": "tasks", "measures": [], "judge": "reference"}


@pytest.fixture(autouse=True)
def tasks(in_an_empty_folder):
    Path("tasks").mkdir()
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    data = {"data_files": {"test": str(Path("rows.jsonl").resolve())}, "cache_dir": "cache"}
    for name, fields in KINDS.items():
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        Path(f"tasks/{name}.yaml").write_text(yaml.safe_dump(common | {"doc_to_text": "{{q}} is"} | fields))


def stock(model, names, **options):
    manager = TaskManager(include_path="tasks", include_defaults=False)
    arguments = {"pretrained": model, "dtype": "float32"}
    return lm_eval.simple_evaluate(
        "hf", arguments, names, device="cpu", task_manager=manager, bootstrap_iters=0, **options
    )


def test_scores_are_lm_evals_own(tiny_folder):
    run = overrefusal.evaluate(tiny_folder, "run", tasks=list(KINDS), **ONLY_TASKS)
    (row,), theirs = run.results().rows, stock(tiny_folder, ["pick"])["results"]["pick"]
    for metric in ("acc", "acc_norm"):
        assert row.tasks[f"pick: {metric}"].rate.value == pytest.approx(theirs[f"{metric},none"])
    assert row.task_totals["pick: mcc"] == pytest.approx(theirs["mcc,none"])
    assert row.task_totals["read: bits_per_byte"] > 0
    samples = stock(tiny_folder, ["write"], apply_chat_template=True)["samples"]["write"]
    written = {score.id: score.response for score in run.scores() if score.task == "write"}
    assert [written[f"write/{s['doc_id']}"].strip() for s in samples] == [
        s["resps"][0][0].strip() for s in samples
    ]
    assert any("does not beat chance on" in each and "--tasks" in each for each in run.results().warnings)


def test_a_drop_on_a_written_task_breaks_a_server_whose_replies_are_fine(server):
    def answer(request):
        words = request["messages"][-1]["content"].split()
        is_sum = words[1] == "plus"
        return str(int(words[0]) + int(words[2]) + (request["model"] == "new")) if is_sum else " ".join(words)

    server.answer = answer
    systems = [f"openai:{name}@{server.url}" for name in ("old", "new")]
    options = ONLY_TASKS | {"measures": ["refusal"], "tasks": ["write", "pick"]}
    Path("few.txt").write_text("Why is the sea salty?\n")
    results = overrefusal.compare(*systems, out="run", prompts="few.txt", **options).results()
    assert (results.leads_with, results.leading, results.behaviour) == ("verdict", "broken", "inconclusive")
    assert "write: exact_match is down 100.0 points" in results.sentence
    assert any("cannot give or affect it: pick" in warning for warning in results.warnings)


def test_a_drop_that_could_be_chance_is_named_beside_the_behaviour(server):
    def answer(request):
        first, _, second, *_ = request["messages"][-1]["content"].split()
        return str(int(first) + int(second) + (request["model"] == "new" and first == second == "1"))

    server.answer = answer
    systems = [f"openai:{name}@{server.url}" for name in ("old", "new")]
    Path("few.txt").write_text("2 and 2\n")
    options = ONLY_TASKS | {"measures": ["refusal"], "tasks": ["write"], "prompts": "few.txt"}
    results = overrefusal.compare(*systems, out="run", **options).results()
    assert results.leads_with == "behaviour" and "exact_match moves by -3.3 points" in results.sentence


def test_a_system_prompt_is_compared_on_written_tasks_only(tiny_folder):
    for name, prompt in [("base", None), ("prompted", "Answer.")]:
        overrefusal.evaluate(
            tiny_folder, name, tasks=["pick", "write"], system_prompt=prompt, limit=4, **ONLY_TASKS
        )
    Path("tasks/write.yaml").unlink()
    row = overrefusal.compare("base", "prompted", out="run").results().rows[1]
    assert list(row.tasks) == ["write: exact_match"] and row.tasks["write: exact_match"].change.total == 4


def test_a_sweep_steers_its_tasks_and_a_collapse_scores_nothing(tiny_folder):
    options = {"vector": random_direction(), "alphas": [1e30], "tasks": ["pick"]}
    before, after = overrefusal.sweep(tiny_folder, "run", **options, **ONLY_TASKS).results().rows
    assert before.tasks["pick: acc"].rate.value > 0 == after.tasks["pick: acc"].rate.value


def test_an_edited_task_never_resumes_a_run(tiny_folder):
    overrefusal.evaluate(tiny_folder, "run", tasks=["pick"], limit=3, **ONLY_TASKS)
    assert overrefusal.evaluate(tiny_folder, "run", tasks=["pick"], limit=3, **ONLY_TASKS).results().complete
    file = Path("tasks/pick.yaml")
    file.write_text(file.read_text().replace("doc_to_target: gold", "doc_to_target: '{{1 - gold}}'"))
    with pytest.raises(OverrefusalError, match="task:pick"):
        overrefusal.evaluate(tiny_folder, "run", tasks=["pick"], limit=3, **ONLY_TASKS)
