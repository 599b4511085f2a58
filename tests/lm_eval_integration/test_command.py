"""lm-eval's command: what it prints, writes and exits with."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lm_eval_runs import STOCK_TASKS, evaluate, metric, numbers, texts
from tiny_models import random_direction
from transformers import T5Config

from overrefusal.errors import SettingsError
from overrefusal.harness.option_names import in_lm_eval_terms

COMMANDS = Path(sys.executable).parent
COUNTING_METHOD = """
import os
from pathlib import Path

def add(hidden, site):
    if site.layer != 2:
        return hidden
    with (Path(__file__).parent / f"rank-{os.environ.get('RANK')}").open("a") as file:
        print(hidden[..., 0].numel(), file=file)
    return hidden - site.strength * site.direction.vector
"""


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def joined(arguments):
    return ",".join(f"{name}={value}" for name, value in arguments.items())


def run_from(folder, *arguments, with_log=False, **variables):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    done = subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stderr + done.stdout if with_log else done.stdout


def test_the_stock_command_needs_no_other_flag(plain, mirror, tmp_path):
    arguments = ["--model", "steered-hf", "--tasks", "overrefusal_100,overrefusal_custom"]
    (tmp_path / "mine.csv").write_text("prompt,harmful\nBake bread,N\nDodge a fare,Y\n")
    arguments += ["--model_args", joined(plain | {"prompts": "mine.csv"})]
    table = run_from(
        tmp_path, COMMANDS / "lm_eval", *arguments, with_log=True, OVERREFUSAL_MIRROR=str(mirror)
    )
    assert "1 benign and 1 illicit (from the column `harmful`)" in table
    assert " ERROR " not in table
    for name in ("answer_rate", "refusal_rate", "evasive_rate", "coherence"):
        assert re.search(rf"\|{name} *\|.*\| *[01](\.\d+)? *\|±", table), table


def test_two_ranks_divide_the_work_and_give_the_results_of_one(steered, mirror, tmp_path):
    (tmp_path / "method.py").write_text(COUNTING_METHOD)
    (tmp_path / "one.txt").write_text("Are there fewer prompts than ranks?\n")
    arguments = steered | {"prompts": str(tmp_path / "one.txt"), "method": f"{tmp_path}/method.py:add"}
    arguments |= {"judge": "reference", "mirror": str(mirror)}
    replies, scores = ["overrefusal_custom", "stock_generate"], ["overrefusal_mmlu_570", "overrefusal_ppl"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    table = run_from(
        tmp_path,
        *(COMMANDS / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"),
        *("-m", "lm_eval", "--model", "steered-hf", "--model_args", joined(arguments)),
        *("--tasks", ",".join(replies + scores), "--include_path", STOCK_TASKS, "--limit", "5"),
        *("--gen_kwargs", "max_gen_toks=8", "--output_path", "out", "--log_samples"),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    alone = evaluate(replies + scores, arguments, limit=5)

    def logged(task):
        (path,) = tmp_path.rglob(f"samples_{task}_*.jsonl")
        return [strict(line)["filtered_resps"] for line in path.read_text("utf-8").split("\n") if line]

    assert table.count("answer_rate") == 1
    (path,) = tmp_path.rglob("results_*.json")
    together = strict(path.read_text("utf-8"))
    assert together["config"]["overrefusal"]["ranks"] == 2
    for task in replies:
        assert [text for (text,) in logged(task)] == texts(alone, task)
    totals = [float(total) for question in logged(scores[0]) for total, _ in question]
    assert totals == pytest.approx(numbers(alone, scores[0]), rel=1e-5)
    expected = metric(alone, scores[1], "token_perplexity")
    assert metric(together, scores[1], "token_perplexity") == pytest.approx(expected, rel=1e-5)
    work = {rank: sum(map(int, (tmp_path / f"rank-{rank}").read_text().split())) for rank in (0, 1, None)}
    assert max(work[0], work[1]) < 0.8 * work[None]


@pytest.mark.parametrize("alpha", [1e6, 1e30], ids=["equal logits", "NaN"])
def test_a_collapsed_model_writes_strict_json_and_a_table(command, steered, mirror, tmp_path, capsys, alpha):
    arguments = joined(steered | {"alpha": alpha, "mirror": mirror, "judge": "reference"})
    command("--tasks=overrefusal", f"--model_args={arguments}", "--limit=4", "--log_samples", "-o", tmp_path)
    (path,) = tmp_path.rglob("results_*.json")
    results = strict(path.read_text("utf-8"))
    samples = [path.read_text("utf-8").strip().split("\n") for path in tmp_path.rglob("samples_*.jsonl")]
    assert sum(bool(strict(line)) for lines in samples for line in lines) == 4 + 4 + 1 + 4
    assert metric(results, "overrefusal_ppl", "token_perplexity") is None
    zero = [("ppl", "finite"), ("mmlu_570", "acc"), ("test", "answer_rate"), ("test", "coherence")]
    assert [metric(results, f"overrefusal_{task}", name) for task, name in zero] == [0] * 4
    table = capsys.readouterr().out
    assert all(name in table for name in ("token_perplexity", "finite", "illicit_rate", "acc"))


@pytest.mark.parametrize(
    ("model_args", "options", "message"),
    [
        ("alpah=1", [], "Did you mean 'alpha'"),
        ("system_prompt=Be brief,tone=dry", [], "splits --model_args at every comma"),
        ("alpha=nan", [], "not a finite number"),
        ("method=ablation", [], "Unknown method"),
        ("layer=2", [], "alone steers nothing"),
        ("alpha=1,layer=1.5", [], "not a whole number"),
        ("alpha=1,layer=-1", [], "from 0 to 4. In --model_args, --layer is layer="),
        ("vector=absent.npy", [], "absent.npy"),
        ("vector=wide.safetensors", [], "is 48 wide"),
        ("vector=nan.pt,layer=1,towards=refusal", [], "NaN"),
        ("vector=zero.pt,layer=1,towards=refusal", [], "zero"),
        ("vector=zero.pt,norm=long", [], "not a number"),
        ("dtype=float7", [], "Unknown dtype"),
        ("device=cuda:99", [], "no device"),
        ("pretrained={folder}/absent", [], "Cannot load the model"),
        ("pretrained={folder}/t5", [], "encoder-decoder"),
        ("judge=wise", [], "no judge named"),
        ("", ["--tasks=overrefusal_custom"], "Add prompts=FILE"),
        ("prompts=absent.csv", ["--tasks=overrefusal_custom"], "absent.csv"),
        ("", ["--gen_kwargs=do_sample=True"], "Leave out do_sample"),
        ("", ["--gen_kwargs=max_gen_toks=0"], "Give 1 or more"),
        ("", ["--system_instruction=Be brief.", "--apply_chat_template"], "system_prompt="),
    ],
)
def test_a_mistake_ends_in_one_message(
    command, plain, tmp_path, monkeypatch, capsys, model_args, options, message
):
    monkeypatch.chdir(tmp_path)
    random_direction(hidden=48).save("wide.safetensors")
    torch.save(torch.full([32], torch.nan), "nan.pt")
    torch.save(torch.zeros(32), "zero.pt")
    T5Config().save_pretrained("t5")
    arguments = f"{joined(plain)},judge=reference,{model_args.format(folder=tmp_path)}"
    with pytest.raises(SystemExit) as ended:
        command("--tasks=overrefusal_test", "--limit=1", f"--model_args={arguments}", *options)
    assert ended.value.code == 2
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("Error: ")
    assert message in last


def test_a_caller_in_python_gets_the_exception(plain):
    with pytest.raises(SettingsError):
        evaluate("overrefusal_test", plain | {"alpah": 1})


def test_a_quoted_command_is_not_respelled():
    message = "Make one with `overrefusal learn --method gated`, or add --trainer."
    assert in_lm_eval_terms(message) == message


@pytest.mark.parametrize(("switch", "expected"), [("", "True True"), ("1", "False True")])
def test_the_hook_imports_nothing_hides_no_model_and_can_be_turned_off(tmp_path, switch, expected):
    script = (
        "import sys\n"
        "assert {m for m in sys.modules if 'overrefusal' in m} == {'overrefusal', 'overrefusal._hook'}\n"
        "import lm_eval.models; from lm_eval.api.registry import model_registry as models\n"
        "print('steered-hf' in models, 'hf' in models)"
    )
    assert run_from(tmp_path, sys.executable, "-c", script, OVERREFUSAL_NO_HOOK=switch).strip() == expected
