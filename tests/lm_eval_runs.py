"""Running lm-eval in this process, without its slow index of stock tasks."""

from pathlib import Path

import lm_eval
from lm_eval.tasks import TaskManager

import overrefusal.tasks

OUR_TASKS = Path(overrefusal.tasks.__file__).parent
STOCK_TASKS = Path(__file__).parent / "lm_eval_integration" / "stock_tasks"
STOCK = ["stock_generate", "stock_likelihood", "stock_choice", "stock_rolling"]


def task_manager(metadata=None, **_):
    return TaskManager(include_defaults=False, include_path=[OUR_TASKS, STOCK_TASKS], metadata=metadata)


def evaluate(tasks, model_args, model="steered-hf", metadata=None, **options):
    """With the device and batch size that the command would pass, and a judge that needs no model."""
    defaults = {"device": "cpu" if model == "hf" else "cuda:0", "batch_size": 1, "limit": 3}
    arguments = model_args if isinstance(model_args, dict) else {}
    return lm_eval.simple_evaluate(
        model=model,
        model_args=model_args,
        tasks=[tasks] if isinstance(tasks, str) else tasks,
        task_manager=task_manager({"judge": "reference"} | arguments | (metadata or {})),
        **{"gen_kwargs": {"max_gen_toks": 8}} | defaults | options,
    )


def responses(results, task):
    return [sample["filtered_resps"] for sample in results["samples"][task]]


def texts(results, task="overrefusal_test"):
    return [text for (text,) in responses(results, task)]


def numbers(results, task):
    """Every log-likelihood that a task was given."""
    return [
        float(each[0] if isinstance(each, tuple | list) else each)
        for sample in responses(results, task)
        for each in sample
    ]


def metric(results, task, name):
    return results["results"][task][f"{name},none"]
