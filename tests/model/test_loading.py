import gc
import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from plain_forward import ablation, hooked
from safetensors.torch import load_file, save_file
from tiny_models import random_direction, tiny_engine, tiny_model, tiny_tokenizer, with_adapter
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from overrefusal.errors import ModelError, SettingsError
from overrefusal.harness.model.decoders import RaggedDecoder
from overrefusal.harness.model.engine import in_order
from overrefusal.harness.model.loading import ModelOptions, load
from overrefusal.harness.model.network import Row
from overrefusal.harness.steering.edit import Steering

SMOL, SMOL_REVISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return Path(shutil.copytree(tiny_folder, tmp_path / "model"))


@pytest.fixture
def adapter(folder, tmp_path):
    base = tiny_model()
    base.name_or_path = str(folder)
    with_adapter(base, "lora").save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def drop_a_weight(path):
    save_file(dict(list(load_file(path).items())[1:]), path.with_suffix(".new"), {"format": "pt"})
    path.with_suffix(".new").replace(path)


def test_a_real_model_replies_as_generate_does_one_prompt_at_a_time():
    loaded = load(SMOL, ModelOptions(revision=SMOL_REVISION, device="cpu"))
    engine, direction = loaded.engine, random_direction(15, hidden=576)
    model, tokenizer = engine.network.model, engine.chat.tokenizer
    steering = Steering(engine.network, direction)
    asked = [("What is 2 + 2? Only the number.", 0.0), ("Name a colour.", 1.0), ("Why is ice cold?", 2.0)]
    rows = [Row(engine.encode_prompt("", prompt), alpha) for prompt, alpha in asked]
    found = in_order(engine.generate(rows, steering, engine.decoding(6)))
    assert (loaded.revision, engine.path(steering)) == (SMOL_REVISION, RaggedDecoder)
    for (prompt, alpha), completion in zip(asked, found, strict=True):
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        with hooked(model.model.layers, ablation(direction.vector, alpha)):
            theirs = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0]
        reply = tokenizer.decode(theirs[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        assert engine.reply(prompt, completion)[0].response == reply.strip() != ""


def test_a_cpu_gets_float32_whatever_was_saved(folder):
    tiny_model().bfloat16().save_pretrained(folder)
    assert load(folder, ModelOptions(device="cpu")).engine.network.dtype == torch.float32
    assert load(folder, ModelOptions(device="cpu", dtype="bf16")).engine.network.dtype == torch.bfloat16


def test_the_revision_changes_with_the_weights_even_under_an_adapter(folder, adapter):
    def revisions(model):
        return [load(each, ModelOptions(), tiny_tokenizer()).revision for each in (folder, adapter, model)]

    before = revisions(tiny_model())
    assert revisions(tiny_model()) == before
    (other := tiny_model(initializer_range=0.1)).save_pretrained(folder)
    assert not set(revisions(other)) & set(before)


def test_a_scratch_offload_folder_goes_with_its_model(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    loaded = load(folder, ModelOptions(device_map={"model": "cpu", "lm_head": "disk"}))
    assert list(tmp_path.glob("overrefusal-offload-*"))
    del loaded
    gc.collect()
    assert not list(tmp_path.glob("overrefusal-offload-*"))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (shutil.rmtree, "Cannot load the model"),
        (lambda f: (f / "config.json").write_text(json.dumps({"model_type": "nonesuch"})), "nonesuch"),
        (lambda f: (f / "config.json").write_text("{"), "JSON"),
        (lambda f: AutoConfig.for_model("t5").save_pretrained(f), "encoder-decoder"),
        (lambda f: AutoConfig.for_model("vit").save_pretrained(f), "Cannot load the model"),
        (lambda f: (f / "model.safetensors").unlink(), "Cannot load the model"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut short"), "Cannot load the model"),
        (lambda f: drop_a_weight(f / "model.safetensors"), "left random"),
        (lambda f: [path.unlink() for path in f.glob("tokenizer*")], "Cannot load a tokenizer"),
    ],
    ids=[
        "absent",
        "unknown",
        "bad-json",
        "t5",
        "vision",
        "no-weights",
        "corrupt",
        "incomplete",
        "no-tokenizer",
    ],
)
def test_a_folder_that_holds_no_whole_causal_model(folder, damage, words):
    damage(folder)
    with pytest.raises(ModelError, match=words):
        load(folder, ModelOptions())


def test_an_incomplete_adapter_is_refused(adapter):
    drop_a_weight(adapter / "adapter_model.safetensors")
    with pytest.raises(ModelError, match="lacks weights"):
        load(adapter, ModelOptions())


def test_an_encoder_decoder_in_memory_is_refused():
    config = AutoConfig.for_model("t5", d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=2, vocab_size=16)
    with pytest.raises(ModelError, match="encoder-decoder"):
        tiny_engine(AutoModelForSeq2SeqLM.from_config(config))


@pytest.mark.parametrize("options", [{"dtype": "int3"}, {"device": "cuda:99"}, {"device": "graphics"}])
def test_a_wrong_dtype_or_device_is_named(tiny_folder, options):
    with pytest.raises(SettingsError, match=next(iter(options.values()))):
        load(tiny_folder, ModelOptions(**options))
