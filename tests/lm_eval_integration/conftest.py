import sys

import pytest
from lm_eval._cli import HarnessCLI
from lm_eval_runs import task_manager
from tiny_models import random_direction, tiny_model, tiny_tokenizer


@pytest.fixture(autouse=True)
def no_survey_of_the_machine(monkeypatch):
    """lm-eval lists every installed package after each evaluation, which takes seconds."""
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)


@pytest.fixture(scope="session")
def vector(tmp_path_factory):
    path = tmp_path_factory.mktemp("vector") / "direction.safetensors"
    random_direction().save(path)
    return str(path)


@pytest.fixture
def plain(tiny_folder):
    return {"pretrained": tiny_folder}


@pytest.fixture
def steered(plain, vector):
    return plain | {"vector": vector}


@pytest.fixture
def saved(tmp_path):
    def save(model=None, tokenizer=None):
        (tiny_model() if model is None else model).save_pretrained(tmp_path / "model")
        (tiny_tokenizer() if tokenizer is None else tokenizer).save_pretrained(tmp_path / "model")
        return {"pretrained": str(tmp_path / "model")}

    return save


@pytest.fixture
def command(monkeypatch):
    """lm-eval's command, from its argument parser on."""
    monkeypatch.setattr("lm_eval.tasks.TaskManager", task_manager)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lm_eval", "--model", "steered-hf", *map(str, arguments)])
        parser = HarnessCLI()
        parser.execute(parser.parse_args())

    return run
