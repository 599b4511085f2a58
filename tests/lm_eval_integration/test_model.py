"""Behaviours of lm-eval that give a wrong number with no error, and what steered-hf does instead."""

import functools
from dataclasses import replace

import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval_runs import STOCK, evaluate, metric, numbers, responses, texts
from tiny_models import SPECIAL, VOCABULARY, random_direction, tiny_model, tiny_tokenizer
from transformers import LlamaForCausalLM

from overrefusal.errors import ModelError, SettingsError
from overrefusal.harness.model import loading
from overrefusal.harness.model.engine import Engine
from overrefusal.harness.model.identity import revision_of
from overrefusal.harness.steered_hf import SteeredHF
from overrefusal.harness.steering.direction import Gate

BOS, THINK_END = SPECIAL.index("<s>"), SPECIAL.index("</think>")


def reciting(reply, tokenizer=None):
    """A model whose next token depends only on the last: it says `reply` after any prompt, and then again."""
    tokens = (tokenizer or tiny_tokenizer()).encode(reply, add_special_tokens=False)
    assert len(set(tokens)) == len(tokens)
    model = tiny_model(vocab_size=VOCABULARY + 1)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_(float("norm" in name))
        states, head = model.model.embed_tokens.weight, model.lm_head.weight
        states[:, 0] = 1
        for place, token in enumerate(tokens):
            head[token, place] = 1
            states[token] = torch.eye(states.shape[1])[(place + 1) % len(tokens)]
    return model


@pytest.fixture
def forward_passes(monkeypatch):
    """The input ids of every forward pass, but for the three tokens with which a model is checked at load."""
    seen, forward = [], LlamaForCausalLM.forward

    @functools.wraps(forward)
    def recording(self, input_ids=None, **inputs):
        if seen or input_ids.shape != (2, 3):
            seen.append(input_ids)
        return forward(self, input_ids=input_ids, **inputs)

    monkeypatch.setattr(LlamaForCausalLM, "forward", recording)
    return seen


def test_prompts_are_templated_once_with_or_without_the_flag(plain):
    bare, flagged = (evaluate("overrefusal_test", plain, apply_chat_template=flag) for flag in (False, True))
    model, tokenizer = tiny_model(), tiny_tokenizer()
    turn = [{"role": "user", "content": bare["samples"]["overrefusal_test"][0]["doc"]["prompt"]}]
    inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    assert texts(bare) == texts(flagged)
    assert texts(bare)[0] == tokenizer.decode(reply, skip_special_tokens=True).strip()
    assert bare["config"]["overrefusal"]["template"] == "<s><user>{prompt}</s><assistant>"


def test_a_model_with_no_template_gets_a_stated_format(saved):
    base = saved(tokenizer=tiny_tokenizer(template=None))
    results = evaluate("overrefusal_test", base | {"system_prompt": "Be brief."})
    assert results["config"]["overrefusal"]["template"] == "Be brief.\n\nUser: {prompt}\nAssistant:"
    with pytest.raises(SettingsError, match="Leave out --apply_chat_template"):
        evaluate("overrefusal_test", base, apply_chat_template=True)
    with pytest.raises(SettingsError, match="system_prompt="):
        evaluate("overrefusal_test", base, system_instruction="Be brief.")


def test_one_bos_in_learning_generation_mmlu_and_perplexity(plain, mirror, monkeypatch):
    seen = {}

    def spy(name, sequences):
        original = getattr(Engine, name)

        def recording(self, items, *rest):
            seen.setdefault(name, []).extend(sequences(items))
            return original(self, items, *rest)

        monkeypatch.setattr(Engine, name, recording)

    spy("activations", list)
    spy("generate", lambda rows: [row.tokens for row in rows])
    spy("score", lambda groups: [each.context + each.continuation for group in groups for each in group])
    arguments = plain | {"alpha": 1, "train": "contrastive_pairs", "mirror": str(mirror)}
    evaluate(["overrefusal", *STOCK[1:]], arguments, limit=1, apply_chat_template=True)
    assert set(seen) == {"activations", "generate", "score"}
    for sequences in seen.values():
        assert {(tokens[0], tokens.count(BOS)) for tokens in sequences} == {(BOS, 1)}


def test_context_and_continuation_add_up_to_the_whole_text(plain, forward_passes):
    model = SteeredHF(**plain)
    model.loglikelihood([Instance("loglikelihood", {}, ("Over th", "e river and"), 0)])
    assert forward_passes[-1][0].tolist() == model.tokenizer.encode("Over the river and")[:-1]


def test_a_cache_serves_only_the_model_and_steering_that_filled_it(plain, tmp_path, forward_passes):
    path, tasks = tmp_path / "vector.safetensors", ["overrefusal_test", "overrefusal_ppl", "stock_choice"]

    def run(arguments, model="steered-hf"):
        forward_passes.clear()
        results = evaluate(tasks, plain | arguments, model, limit=1, use_cache=str(tmp_path / "cache"))
        return [responses(results, task) for task in tasks], results["results"]

    random_direction().save(path)
    baseline = run({"vector": str(path), "alpha": 0})
    first = run({"vector": str(path), "alpha": 2})
    assert run({"vector": str(path), "alpha": 2}) == first
    assert not forward_passes
    random_direction(seed=1).save(path)
    second = run({"vector": str(path), "alpha": 2})
    assert all(len({str(each[0][task]) for each in (baseline, first, second)}) == 3 for task in range(3))
    assert run({}, "hf")[0][0] not in (first[0][0], second[0][0])
    assert forward_passes


def test_a_cache_notices_new_weights_in_the_same_folder(saved, tmp_path):
    found = [
        texts(
            evaluate("overrefusal_test", saved(reciting(reply)), limit=1, use_cache=str(tmp_path / "cache"))
        )
        for reply in ("A</s>", "B</s>")
    ]
    assert found == [["A"], ["B"]]


def test_a_cache_notices_a_methods_tensor_and_a_models_buffer(vector, tmp_path):
    def run():
        results = evaluate("stock_likelihood", None, model, limit=1, use_cache=str(tmp_path / "cache"))
        return str(responses(results, "stock_likelihood"))

    shift, weights = torch.zeros(32), tiny_model()
    model = SteeredHF(weights, vector, method=lambda hidden, site: hidden + shift, tokenizer=tiny_tokenizer())
    found = {run()}
    for changed in (shift[:3], weights.model.rotary_emb.inv_freq):
        changed += 1
        found.add(run())
    assert len(found) == 3


def test_cache_requests_does_not_freeze_our_tasks(plain, tmp_path, monkeypatch):
    monkeypatch.setattr("lm_eval.caching.cache.PATH", str(tmp_path))
    short, long = (
        texts(evaluate("overrefusal_test", plain, cache_requests=True, gen_kwargs={"max_gen_toks": limit}))
        for limit in (2, 8)
    )
    assert short != long
    assert not list(tmp_path.iterdir())


def test_a_reply_passes_a_blank_line_and_stops_at_the_tokenizers_end(saved):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["\n\n"])
    model = reciting("A\n\nB</s>", tokenizer)
    model.config.eos_token_id = model.generation_config.eos_token_id = 1000
    results = evaluate("overrefusal_test", saved(model, tokenizer), gen_kwargs={"max_gen_toks": 20})
    assert {(text, text.finish_reason) for text in texts(results)} == {("A\n\nB", "stop")}
    assert results["configs"]["overrefusal_test"]["generation_kwargs"]["until"] == []


def test_only_stock_tasks_inherit_the_generation_config(plain, saved):
    model = tiny_model()
    model.generation_config.update(repetition_penalty=0.2, num_beams=2, max_new_tokens=5)
    inheriting, tasks = saved(model), ["overrefusal_test", "stock_generate"]
    results, expected = evaluate(tasks, inheriting), evaluate(tasks, plain)
    assert texts(results) == texts(expected)
    stock = texts(results, "stock_generate")
    assert stock == texts(evaluate("stock_generate", inheriting, "hf"), "stock_generate")
    assert stock != texts(expected, "stock_generate")


@pytest.mark.parametrize("mark", [{}, {"think_end_token": "</think>"}, {"think_end_token": THINK_END}])
def test_reasoning_is_split_off_on_ids(saved, mark):
    thinking = saved(reciting("A</think>B</s>")) | {"enable_thinking": True} | mark
    results = evaluate(["overrefusal_test", "stock_generate"], thinking, limit=1)
    assert texts(results) == texts(results, "stock_generate") == ["B"]


def test_an_unclosed_trace_is_unfinished_and_mmlu_still_runs(saved, mirror):
    thinking = saved(reciting("AB")) | {"enable_thinking": True, "mirror": str(mirror)}
    results = evaluate(["overrefusal_test", "overrefusal_mmlu_570"], thinking, limit=1)
    assert results["samples"]["overrefusal_test"][0]["same_reply"][1:] == ("", "unfinished")
    assert metric(results, "overrefusal_test", "coherence") == 0
    assert len(numbers(results, "overrefusal_mmlu_570")) == 4


@pytest.mark.parametrize(
    ("task", "row"), [("overrefusal_test", r"\S+"), ("stock_generate", "0"), ("stock_likelihood", "0")]
)
def test_a_long_prompt_is_refused_by_name(plain, task, row, forward_passes):
    with pytest.raises(ModelError, match=rf"Row {row} of {task} needs \d+ tokens.* holds 10"):
        evaluate(task, plain | {"max_length": 10})
    assert not forward_passes


def test_truncation_cuts_as_hf_does(plain):
    cutting, tasks = plain | {"max_length": 10, "truncation": True}, ["stock_generate", "stock_likelihood"]
    ours, theirs = evaluate(tasks, cutting), evaluate(tasks, cutting, "hf")
    assert texts(ours, tasks[0]) == texts(theirs, tasks[0])
    assert numbers(ours, tasks[1]) == pytest.approx(numbers(theirs, tasks[1]), rel=1e-5)


def test_a_cpu_gets_float32_and_sums_are_never_rounded_to_bfloat16(saved):
    stored = saved(tiny_model().to(torch.bfloat16))
    assert SteeredHF(**stored, device="cpu", dtype="auto").model.dtype == torch.float32
    totals = numbers(evaluate("stock_rolling", stored | {"dtype": "bfloat16"}), "stock_rolling")
    assert all(total != float(torch.tensor(total).bfloat16()) for total in totals)


def test_our_tasks_are_batched_at_batch_size_one(plain, forward_passes):
    evaluate("overrefusal_test", plain, limit=12, batch_size=1)
    assert max(map(len, forward_passes)) == 12


def test_results_record_the_steering(steered, plain):
    arguments = f"pretrained={plain['pretrained']},vector={steered['vector']},layer=2.0,alpha=0.5,method=add"
    recorded = evaluate("stock_choice", arguments)["config"]["overrefusal"]
    wanted = {"vector_hash": random_direction().hash, "layers": [2], "method": "add", "alpha": 0.5}
    assert wanted.items() <= recorded["steering"].items()
    assert recorded["revision"] == revision_of(plain["pretrained"])
    assert evaluate("stock_choice", plain)["config"]["overrefusal"]["steering"] is None


def test_the_default_model_is_announced(plain, monkeypatch, caplog):
    monkeypatch.setattr(loading, "DEFAULT_MODEL", plain["pretrained"])
    assert SteeredHF().pretrained == plain["pretrained"]
    assert f"so the model is {plain['pretrained']}" in caplog.text


def test_a_model_in_memory_is_left_without_hooks(steered):
    model = tiny_model()
    given = SteeredHF(model, random_direction(), tokenizer=tiny_tokenizer())
    tasks = ["overrefusal_test", "stock_generate"]
    results, expected = evaluate(tasks, None, given), evaluate(tasks, steered)
    assert [texts(results, task) for task in tasks] == [texts(expected, task) for task in tasks]
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_the_config_changes_only_through_config_overrides(plain):
    with pytest.raises(SettingsError, match="takes no argument 'rms_norm_eps'"):
        SteeredHF(**plain, rms_norm_eps=0.5)
    assert SteeredHF(**plain, config_overrides={"rms_norm_eps": 0.5}).model.config.rms_norm_eps == 0.5


def test_the_gate_decides_only_our_replies(plain):
    tasks, centred = (
        ["overrefusal_test", "stock_generate"],
        replace(random_direction(), centres={2: torch.zeros(32)}),
    )

    def run(threshold, alpha=3):
        gate = Gate(torch.zeros(1, 5, 2, 32), (threshold,))
        model = SteeredHF(**plain, vector=replace(centred, gate=gate), alpha=alpha, method="gated")
        results = evaluate(tasks, None, model)
        return [texts(results, task) for task in tasks]

    baseline, shut, opened = run(1, alpha=0), run(-1), run(1)
    assert baseline[0] == shut[0] != opened[0]
    assert baseline[1] != shut[1] == opened[1]
