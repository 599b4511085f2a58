"""Whatever changes a model's replies changes its identity, and nothing else does."""

import shutil

import peft
import pytest
import torch
import xxhash
from tiny_models import tiny_model, tiny_tokenizer, with_adapter

from overrefusal.harness.model.identity import STATE, files_identity, memory_identity
from overrefusal.harness.model.loading import ModelOptions, load


def identity(model):
    return memory_identity(model, tiny_tokenizer())


def as_in_format_1(revision):
    return revision.partition(STATE)[0]


def scale_output(model, factor):
    model.model.norm.register_forward_hook(lambda module, args, output: output * factor)


CHANGES = {
    "weight": lambda model: model.lm_head.weight.data[5].add_(1),
    "buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    "attribute": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 1.0),
    "config": lambda model: setattr(model.config, "num_hidden_layers", 3),
    "hook": lambda model: scale_output(model, 2),
    "forward": lambda model: setattr(model.model.norm, "forward", lambda hidden: hidden),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_a_model_in_memory(name):
    CHANGES[name](first := tiny_model())
    CHANGES[name](second := tiny_model())
    assert identity(first) == identity(second) != identity(tiny_model())


def test_using_and_saving_a_model_change_nothing(tmp_path):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    before = load(model, ModelOptions(), tokenizer)
    before.engine.path()
    model.generate(torch.tensor([[11, 12]]), max_new_tokens=2, output_hidden_states=True)
    model.train().save_pretrained(tmp_path)
    assert load(model, ModelOptions(), tokenizer).revision == before.revision


def test_format_1_recorded_a_hash_of_the_parameters_alone():
    model = tiny_model(tie_word_embeddings=True)
    stored = xxhash.xxh3_64_hexdigest(b"".join(p.detach().numpy().tobytes() for p in model.parameters()))
    assert as_in_format_1(identity(model)) == f"weights:{stored}"


def test_each_state_of_an_adapter_is_another_model():
    model = with_adapter(tiny_model(), "lora")
    model.add_adapter("other", peft.LoraConfig(r=4, init_lora_weights=False))
    found = [identity(model)]
    with model.disable_adapter():
        found.append(identity(model))
    assert identity(model) == found[0]
    model.set_adapter("other")
    found.append(identity(model))
    model.base_model.model.model.layers[0].self_attn.q_proj.set_scale("other", 0.5)
    found.append(identity(model))
    model.merge_adapter()
    found.append(identity(model))
    assert len(set(found)) == 5
    assert as_in_format_1(found[0]) != as_in_format_1(found[2])


def test_offloaded_weights_count(tmp_path):
    found = []
    for change in (0, 0, 1):
        model = tiny_model()
        model.lm_head.weight.data += change
        model.save_pretrained(folder := tmp_path / str(len(found)))
        options = ModelOptions(device_map={"model": "cpu", "lm_head": "disk"})
        found.append(identity(load(folder, options, tiny_tokenizer()).engine.network.model))
    assert found[0] == found[1] != found[2]


def test_a_hook_that_cannot_be_read_makes_the_model_unrepeatable():
    scale_output(model := tiny_model(), (k for k in range(3)))
    assert identity(model).startswith("unrepeatable:")


def test_a_folders_identity_needs_no_weights_and_covers_options_and_code(tiny_folder, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    monkeypatch.setenv("HOME", str(tmp_path))
    plain, trusting = ModelOptions(), ModelOptions(trust_remote_code=True)
    found = [files_identity(folder, plain)]
    assert load("~/model", plain).revision == files_identity("~/model", plain) == found[0]
    (folder / "modeling.py").write_text("SCALE = 2")
    assert files_identity(folder, plain) == found[0]
    found += [files_identity(folder, trusting), files_identity(folder, ModelOptions(load_in_4bit=True))]
    found += [files_identity(folder, plain, tiny_tokenizer(template)) for template in ("a", "b")]
    assert len(set(found)) == 5
