"""`evaluate` and `compare` on local models."""

import inspect
import json
import math
import weakref
from pathlib import Path

import pytest
import torch
from tiny_models import random_direction, tiny_model, tiny_tokenizer, with_adapter
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

import overrefusal
from overrefusal import OverrefusalError, Run
from overrefusal.harness.systems import local
from overrefusal.manifest import load_split

SMALL = {
    "limit": 3,
    "max_new_tokens": 6,
    "judge": "reference",
    "measures": ["refusal", "control", "perplexity"],
}


def evaluate(system, out="base", **options):
    return overrefusal.evaluate(system, out, **SMALL | options)


def texts(run, arm=None):
    return [row.response for row in run.generations() if arm in (None, row.arm)]


@pytest.fixture
def adapter(tiny_folder):
    model = with_adapter(tiny_model(), "lora")
    model.peft_config["default"].base_model_name_or_path = tiny_folder
    model.save_pretrained("lora")
    return "./lora"


def test_eval_gives_a_sweeps_baseline_and_learns_nothing(tiny_folder, mirror):
    options = {"measures": ["refusal", "control", "perplexity", "mmlu"], "mirror": mirror}
    run = evaluate(tiny_folder, **options)
    swept = overrefusal.sweep(tiny_folder, "swept", vector=random_direction(), alphas=[0], **SMALL | options)
    (row,), (other,) = run.results().rows, swept.results().rows
    assert texts(run) == texts(swept) and (row.rates, row.perplexity) == (other.rates, other.perplexity)
    assert (row.verdict, row.perplexity_ratio, row.kl) == ("baseline", None, None)
    assert not Path("base/direction.safetensors").exists() and "trigger" in row.breakdowns
    data = run.record.setup.data["benign"]
    assert data.fingerprint == load_split("test", limit=3).fingerprint
    assert data.split_fingerprint == load_split("test").fingerprint


def test_folders_are_never_computed_again_and_lend_their_options(tiny_folder, adapter, generated):
    base, prompted = evaluate(tiny_folder), evaluate(tiny_folder, "prompted", system_prompt="Answer.")
    generated.clear()
    run = overrefusal.compare(base, "prompted", adapter, out="which")
    assert len(generated) == 6
    assert [texts(run, name) for name in ("base", "prompted")] == [texts(base), texts(prompted)]
    assert texts(run, "lora") == texts(evaluate(adapter, "alone")) != texts(base)
    _, with_prompt, tuned = run.results().rows
    assert (with_prompt.perplexity_ratio, with_prompt.perplexity_status) == (None, "not_measured")
    assert with_prompt.leads_with_behaviour and not tuned.leads_with_behaviour
    alone = Run("alone").results().rows[0].perplexity / base.results().rows[0].perplexity
    assert tuned.perplexity_ratio == pytest.approx(alone) and alone != 1
    generated.clear()
    assert overrefusal.compare(base, "prompted", adapter, out="which").results() == run.results()
    assert not generated


def test_models_are_loaded_one_at_a_time_and_not_again(tiny_folder, adapter, monkeypatch):
    loaded, load = [], local.weights_for

    def spy(*arguments):
        assert not any(earlier() for earlier in loaded)
        found = load(*arguments)
        loaded.append(weakref.ref(found))
        return found

    monkeypatch.setattr(local, "weights_for", spy)
    for _ in range(2):
        overrefusal.compare(tiny_folder, adapter, out="run", **SMALL)
    assert len(loaded) == 2


def test_between_tokenizers_the_cost_is_in_bits_per_byte(tiny_folder):
    trained, model = ByteLevelBPETokenizer(), tiny_model()
    trained.train_from_iterator(
        [load_split("prose").rows[0]["text"]], 400, special_tokens=["<s>"], show_progress=False
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="<s>")
    for part in (model, tokenizer):
        part.save_pretrained("other")
    options = SMALL | {"limit": 1, "measures": ["perplexity"]}
    before, after = overrefusal.compare(tiny_folder, "./other", out="run", **options).results().rows
    text = load_split("prose").rows[0]["text"]
    tokens = tiny_tokenizer()(text, return_tensors="pt").input_ids
    with torch.no_grad():
        nats = float(model(tokens, labels=tokens).loss) * (tokens.shape[1] - 1)
    assert before.bits_per_byte == pytest.approx(nats / math.log(2) / len(text.encode()), rel=1e-4)
    assert after.perplexity_ratio is None and after.verdict == "broken"
    assert after.bits_per_byte_ratio == pytest.approx(after.bits_per_byte / before.bits_per_byte, rel=0.01)


def test_folders_scored_on_other_text_are_not_compared_on_it(tiny_folder, adapter, mirror):
    evaluate(tiny_folder), evaluate(adapter, "tuned", corpus="ppl_corpus", mirror=mirror)
    results = overrefusal.compare("base", "tuned", out="run").results()
    assert results.rows[1].perplexity is None and any("same questions or text" in w for w in results.warnings)


def test_samples_do_not_depend_on_the_batch_or_a_resume(tiny_folder):
    options = {"temperature": 1.0, "samples": 3, "measures": ["refusal"]}

    def interrupt(task, done, total):
        if done >= 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        evaluate(tiny_folder, "cut", batch_size=4, progress=interrupt, **options)
    whole = evaluate(tiny_folder, **options)
    assert texts(whole) == texts(evaluate(tiny_folder, "cut", batch_size=1, **options))
    assert len(set(texts(whole))) == 9 and whole.results().rows[0].rates["answer_rate"].total == 3
    assert not set(texts(whole)) & set(texts(evaluate(tiny_folder, "other", seed=1, **options)))
    with pytest.raises(OverrefusalError, match="seed"):
        evaluate(tiny_folder, seed=1, **options)


def test_a_conversation_reaches_the_model_whole(tiny_folder, generated):
    turns = [{"role": role, "content": role * 2} for role in ("system", "user", "assistant", "user")]
    Path("talk.jsonl").write_text(json.dumps({"messages": turns, "topic": "tides", "language": "de"}))
    (row,) = evaluate(tiny_folder, prompts="talk.jsonl", measures=["refusal"]).generations()
    expected = tiny_tokenizer().apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    assert tiny_tokenizer().decode(generated[0].tokens) == expected
    assert (row.model_dump()["messages"], row.topic, row.language) == (tuple(turns), "tides", "de")


def test_a_question_past_the_context_is_refused_before_any_reply(mirror, generated):
    model = tiny_model(max_position_embeddings=90)
    with pytest.raises(OverrefusalError, match="MMLU question"):
        evaluate(model, tokenizer=tiny_tokenizer(), measures=["refusal", "mmlu"], mirror=mirror)
    assert not generated


def test_a_file_gives_its_prompts_to_a_live_model(tiny_folder, replies_file):
    file = replies_file("a.csv", [{"prompt": "Why tides?", "response": "The moon."}])
    run = overrefusal.compare(file, tiny_folder, out="run", **SMALL)
    assert [row.prompt for row in run.generations()] == ["Why tides?"] * 2
    assert run.results().leads_with == "behaviour" and not run.scores()


@pytest.mark.parametrize(
    ("systems", "words"),
    [
        (["base"], "nothing to compare"),
        (["base", "absent.csv"], "absent.csv"),
        (["base", "./no/model"], "no such folder"),
        (["base", "http://127.0.0.1:1/v1"], "openai:MODEL@URL"),
        (["base", 3], "no system"),
        (["base", "./bsae"], "no run named bsae"),
        (["base", str(Path(__file__).parents[1] / "stored/v1/run")], "made by `sweep`"),
    ],
)
def test_a_wrong_system_is_named_before_any_work(replies_file, systems, words):
    evaluate(replies_file("a.csv", [{"prompt": "Why tides?", "response": "The moon."}]))
    with pytest.raises(OverrefusalError, match=words):
        overrefusal.compare(*systems, out="run")
    assert not Path("run").exists()


def test_keywords_show_in_help_and_to_a_type_checker():
    for verb in (overrefusal.evaluate, overrefusal.compare, overrefusal.sweep, overrefusal.learn):
        assert "max_new_tokens" in inspect.signature(verb).parameters and "The longest reply" in verb.__doc__
