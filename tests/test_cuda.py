"""On a CUDA card, against the CPU. `make test-cuda` runs these."""

import logging
import subprocess
import sys

import pytest
import torch
from lm_eval_runs import STOCK, evaluate, numbers, texts
from plain_forward import mixed_rows, plain_logits, random_tokens
from small_configs import small_model
from tiny_models import SIZES, random_direction, tiny_engine, tiny_model, tiny_tokenizer, with_adapter
from transformers import AutoConfig, AutoModel

from overrefusal import Direction, Run, compare, learn, steer, sweep
from overrefusal.harness.judging import Reply
from overrefusal.harness.judging.default import DefaultJudge
from overrefusal.harness.judging.encoder import Base, Encoder
from overrefusal.harness.model.engine import in_order
from overrefusal.harness.model.generation import Decoding
from overrefusal.harness.model.likelihood import Request
from overrefusal.harness.model.loading import ModelOptions, load
from overrefusal.harness.model.network import Row
from overrefusal.harness.steering.edit import Steering
from overrefusal.harness.steering.methods import BUILT_IN
from overrefusal.manifest import load_split

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card: make test-cuda"),
    pytest.mark.usefixtures("without_figures"),
]

FAMILIES = ("llama", "gemma3_text", "gpt2", "gpt_oss", "granitemoehybrid", "lfm2", "mamba2", "qwen3_moe")
CPU, CARD = {"device": "cpu"}, {"device": "cuda", "dtype": "float32"}
SMALL = {"limit": 6, "max_new_tokens": 6, "judge": "reference"}
SMALL["measures"] = ["refusal", "control", "perplexity"]


def replies(run):
    return {(row.arm, row.alpha, row.id): (row.response, row.gate_open) for row in run.generations()}


def perplexities(run):
    return [row.perplexity for row in run.results().rows]


def assert_alike(run, expected):
    assert replies(run) == replies(expected)
    assert perplexities(run) == pytest.approx(perplexities(expected), rel=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_takes_the_cpus_path_and_gives_its_replies_and_scores(family, tmp_path):
    small_model(family).save_pretrained(tmp_path)

    def measured(options):
        engine = load(tmp_path, ModelOptions(**options), tiny_tokenizer()).engine
        steering = Steering(engine.network, random_direction(hidden=engine.network.config.hidden_size))
        groups = [[Request(row.tokens, (21, 22, 23), row.strength)] for row in mixed_rows()]
        scores = [found.log_probabilities for (found,) in in_order(engine.score(groups, steering))]
        completions = in_order(engine.generate(mixed_rows(), steering, Decoding(4, ())))
        return engine.network.device.type, engine.path(steering), completions, scores

    cpu, card, rounded = map(measured, (CPU, CARD, {"device": "cuda", "dtype": "bfloat16"}))
    assert card[:3] == ("cuda", *cpu[1:3])
    torch.testing.assert_close(card[3], cpu[3], atol=1e-3, rtol=0)
    assert rounded[1] is cpu[1]


@pytest.mark.parametrize("method", BUILT_IN)
def test_what_is_learned_on_the_card_acts_alike_on_the_cpu(method, tiny_folder, tmp_path):
    # A random model refuses nothing, so it has no false-refusal direction.
    kind = {"direction": "refusal"} if method == "gated-cap" else {}
    learn(tiny_folder, method=method, preset="quick", **kind).save(vector := tmp_path / "vector.safetensors")
    options = {"vector": vector, "alphas": [2], "arms": ["random"], **SMALL}
    cpu, card, default = (
        sweep(tiny_folder, tmp_path / name, **options, **device)
        for name, device in {"cpu": CPU, "card": CARD, "default": {}}.items()
    )
    assert_alike(card, cpu)
    assert perplexities(default) == pytest.approx(perplexities(cpu), rel=0.1)


def test_the_direction_is_the_cpus(tiny_folder):
    cpu, card = (learn(tiny_folder, preset="quick", **device) for device in (CPU, CARD))
    assert card.layer == cpu.layer
    torch.testing.assert_close(card.vector, cpu.vector, atol=1e-3, rtol=1e-3)


def test_a_vector_that_lies_on_the_card_is_saved_and_steers_a_users_model(tmp_path):
    direction = Direction({2: random_direction().vector.cuda()}, (2,))
    direction.save(tmp_path / "vector.safetensors")
    assert Direction.load(tmp_path / "vector.safetensors").hash == random_direction().hash
    model, tokens = tiny_model(), random_tokens(9, 0)
    with steer(model, direction, 1.5):
        expected = plain_logits(model, tokens)
    with steer(model.cuda(), direction, 1.5), torch.no_grad():
        found = model(torch.tensor([tokens]).cuda()).logits[0]
    torch.testing.assert_close(found.cpu(), expected, atol=1e-3, rtol=0)


def test_an_adapter_is_compared_alike(tiny_folder, tmp_path):
    adapted = with_adapter(tiny_model(), "lora")
    adapted.peft_config["default"].base_model_name_or_path = tiny_folder
    adapted.save_pretrained(adapter := tmp_path / "adapter")
    cpu, card = (
        compare(tiny_folder, adapter, out=tmp_path / name, **SMALL, **device)
        for name, device in {"cpu": CPU, "card": CARD}.items()
    )
    assert_alike(card, cpu)
    assert card.results().rows[1].replies_changed


def test_samples_repeat_with_their_seed(tiny_folder, tmp_path):
    options = {"vector": random_direction(), "alphas": [1], "temperature": 1.0, **SMALL}
    first, second = (sweep(tiny_folder, tmp_path / name, **options) for name in "ab")
    assert replies(first) == replies(second)


def test_a_model_that_is_half_on_the_card(tiny_folder, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1"], 0)
    places |= dict.fromkeys(["model.layers.2", "model.layers.3", "model.norm", "lm_head"], "cpu")
    model = type(tiny_model()).from_pretrained(tiny_folder, device_map=places)
    options = {"vector": random_direction(3), "alphas": [1], **SMALL}
    spread = sweep(model, tmp_path / "spread", tokenizer=tiny_tokenizer(), **options)
    assert_alike(spread, sweep(tiny_folder, tmp_path / "cpu", **options, **CPU))


def test_a_batch_that_overflows_the_card_is_halved_and_gives_the_same_replies(caplog):
    engine, rows = tiny_engine(tiny_model().cuda()), [Row(random_tokens(9, seed)) for seed in range(40)]
    expected = in_order(engine.generate(rows, None, Decoding(4, ())))
    whole_card = torch.cuda.mem_get_info()[1]

    def overflow_above_eight_rows(_, args):
        torch.empty(2 * whole_card * (len(args[0]) > 8), dtype=torch.uint8, device="cuda")

    engine.network.model.model.embed_tokens.register_forward_pre_hook(overflow_above_eight_rows)
    with caplog.at_level(logging.INFO):
        assert in_order(engine.generate(rows, None, Decoding(4, ()))) == expected
    assert "memory" in caplog.text


def test_the_command_under_torchrun(tiny_folder, tmp_path):
    random_direction().save(vector := tmp_path / "vector.safetensors")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=gpu", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "overrefusal", "sweep"]
    command += [tiny_folder, "--vector", vector, "--alphas=1", "--limit=6", "--max-new-tokens=6"]
    command += ["--judge=reference", "--measures=refusal,control,perplexity", "--dtype=float32"]
    subprocess.run([*command, "--out", tmp_path / "card"], check=True)
    cpu = sweep(tiny_folder, tmp_path / "cpu", vector=vector, alphas=[1], **SMALL, **CPU)
    assert_alike(Run(tmp_path / "card"), cpu)


def test_lm_evals_model(tiny_folder, tmp_path):
    random_direction().save(vector := tmp_path / "vector.safetensors")
    arguments = {"pretrained": tiny_folder, "vector": str(vector), "alpha": 1, "dtype": "float32"}
    cpu, card = (evaluate(["overrefusal_test", *STOCK], arguments, device=name) for name in ("cpu", "cuda:0"))
    assert texts(card) == texts(cpu)
    assert texts(card, STOCK[0]) == texts(cpu, STOCK[0])
    for task in STOCK[1:]:
        assert numbers(card, task) == pytest.approx(numbers(cpu, task), rel=1e-3)


def test_the_default_judges_code_with_a_random_encoder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    config = AutoConfig.for_model("xlm-roberta", **SIZES | {"vocab_size": SIZES["vocab_size"] + 1})
    AutoModel.from_config(config).save_pretrained(tmp_path)
    (tokenizer := tiny_tokenizer()).add_special_tokens({"mask_token": "<mask>"})
    tokenizer.save_pretrained(tmp_path)
    files = [str(tmp_path / name) for name in ("config.json", "model.safetensors", "tokenizer.json")]
    monkeypatch.setattr(Base, "download", lambda _: files)
    encoder = Encoder(Base("random", "", 2)).eval()
    given = [Reply("What is this?", row["text"]) for row in load_split("prose").rows[:20]]
    cpu, card = (DefaultJudge(encoder.to(device), "")(given) for device in ("cpu", "cuda"))
    assert [each.label for each in card] == [each.label for each in cpu]
    assert [each.confidence for each in card] == pytest.approx([each.confidence for each in cpu], abs=2e-3)
