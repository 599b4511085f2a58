"""Every kind of model gives the results of a plain forward pass, by the fast path or an announced one."""

from contextlib import nullcontext

import pytest
import torch
from plain_forward import (
    ablation,
    assert_generates_plainly,
    assert_scores_plainly,
    hook_count,
    hooked,
    mixed_rows,
    plain_logits,
    random_tokens,
)
from tiny_models import random_direction, tiny_engine, tiny_model, tiny_multimodal, with_adapter

from overrefusal.errors import ModelError
from overrefusal.harness.model.decoders import PaddedDecoder, PlainDecoder, RaggedDecoder, UnpaddedDecoder
from overrefusal.harness.model.engine import in_order
from overrefusal.harness.model.generation import Decoding
from overrefusal.harness.model.likelihood import Request
from overrefusal.harness.model.loading import ModelOptions, load
from overrefusal.harness.model.memory import Room
from overrefusal.harness.model.network import Row
from overrefusal.harness.steering import steer
from overrefusal.harness.steering.edit import Steering

LAYERS = "model.layers"
UNTIED = {"tie_word_embeddings": False}  # A random model with tied weights repeats its last token.
# The window is longer than any probe, and shorter than the longest prompts.
WINDOW = {"sliding_window": 14}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA = UNTIED | WINDOW | ALTERNATING | {"head_dim": 8}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8}
GRANITE = {"logits_scaling": 0.5, "embedding_multiplier": 3.0, "residual_multiplier": 0.7}
GRANITE_4 = GRANITE | MAMBA | {"num_local_experts": 0, "shared_intermediate_size": 64}
XLM = UNTIED | {"causal": True, "embed_init_std": 1.0, "eos_token_id": 2}
GEMMA_3N = GEMMA | {"vocab_size_per_layer_input": 1024, "hidden_size_per_layer_input": 4, "laurel_rank": 4}

FAMILIES = {
    "llama": ("llama", {}, LAYERS, RaggedDecoder),
    "mistral": ("mistral", WINDOW, LAYERS, RaggedDecoder),
    "qwen2": ("qwen2", WINDOW | ALTERNATING | {"use_sliding_window": True}, LAYERS, RaggedDecoder),
    "qwen3": ("qwen3", {"head_dim": 16}, LAYERS, RaggedDecoder),
    "mixtral": ("mixtral", {"num_local_experts": 4}, LAYERS, RaggedDecoder),
    "gemma2": ("gemma2", GEMMA | {"final_logit_softcapping": 3.0}, LAYERS, PaddedDecoder),
    "gemma3": ("gemma3_text", GEMMA, LAYERS, RaggedDecoder),
    "gemma3n": ("gemma3n_text", GEMMA_3N | {"num_kv_shared_layers": 2}, LAYERS, RaggedDecoder),
    "olmo2": ("olmo2", {}, LAYERS, RaggedDecoder),
    "phi3": ("phi3", {}, LAYERS, RaggedDecoder),
    "granite": ("granite", GRANITE, LAYERS, RaggedDecoder),
    "granite4": ("granitemoehybrid", GRANITE_4 | {"layer_types": ["attention"] * 4}, LAYERS, RaggedDecoder),
    "opt": ("opt", UNTIED | {"ffn_dim": 64, "init_std": 0.2}, "model.decoder.layers", RaggedDecoder),
    "gpt2": ("gpt2", UNTIED, "transformer.h", RaggedDecoder),
    "bloom": ("bloom", UNTIED, "transformer.h", PaddedDecoder),
    "falcon": ("falcon", UNTIED, "transformer.h", RaggedDecoder),
    # Its `get_decoder` gives the output layer.
    "modernbert": ("modernbert-decoder", UNTIED | {"local_attention": 28}, LAYERS, RaggedDecoder),
    "granite4-hybrid": (
        "granitemoehybrid",
        GRANITE_4 | {"layer_types": ["mamba", "attention"] * 2},
        LAYERS,
        UnpaddedDecoder,
    ),
    "falcon_h1": ("falcon_h1", MAMBA | {"mamba_d_ssm": 32}, LAYERS, UnpaddedDecoder),
    "mamba": ("mamba", UNTIED | {"state_size": 4}, "backbone.layers", UnpaddedDecoder),
    "rwkv": ("rwkv", {}, "rwkv.blocks", PlainDecoder),
}


def assert_plain(engine, blocks, path, caplog, rows=None):
    direction = random_direction(hidden=engine.network.config.hidden_size)
    steering = Steering(engine.network, direction)

    def plainly(row):
        return hooked(blocks, ablation(direction.vector, row.strength))

    assert_generates_plainly(engine, steering, plainly, rows)
    assert_scores_plainly(engine, steering, plainly, rows)
    assert engine.path(steering) is path
    notes = [record.message for record in caplog.records if record.name.startswith("overrefusal")]
    assert [path.description in note for note in notes] == (
        [] if path in (RaggedDecoder, PaddedDecoder) else [True]
    )

    # An edit at one boundary lets strengths share the blocks below it.
    def subtracting(row):
        return hooked(blocks, lambda h, boundary: h - row.strength * direction.vector if boundary == 2 else h)

    adding = Steering(engine.network, direction, "add")
    assert_generates_plainly(engine, adding, subtracting, rows)
    assert_scores_plainly(engine, adding, subtracting, rows)
    assert adding.untouched_blocks == 2

    model, row = engine.network.model, mixed_rows()[1]
    unsteered = plain_logits(model, row.tokens)
    with plainly(row):
        expected = plain_logits(model, row.tokens)
    assert (expected - unsteered).abs().max() > 0.01
    torch.testing.assert_close(engine.logits(row, steering), expected, atol=3e-4, rtol=0)


def assert_records_plainly(engine, blocks):
    prompts = [row.tokens for row in mixed_rows()[2:5]]
    for tokens, found in zip(prompts, in_order(engine.activations(prompts)), strict=True):
        states = []

        def keep(hidden, boundary, states=states, tokens=tokens):
            stream = hidden.reshape(-1, *hidden.shape[-2:])[0, 1 - len(tokens) :]
            states.append(torch.stack([stream[-1], stream.mean(0)]))
            return hidden

        with hooked(blocks, keep):
            plain_logits(engine.network.model, tokens)
        torch.testing.assert_close(found[1:], torch.stack(states), atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_family(name, caplog):
    family, changes, blocks, path = FAMILIES[name]
    model = tiny_model(family, **changes)
    engine, blocks = tiny_engine(model), model.get_submodule(blocks)
    assert_plain(engine, blocks, path, caplog)
    assert_records_plainly(engine, blocks)

    # Only `steer` runs inside `generate`, where it must tell the reply from the prompt by the model's cache.
    def count_replies(hidden, site):
        replies.append(int(site.is_reply.sum()))
        return hidden

    replies = []
    with steer(model, random_direction(), method=count_replies):
        model.generate(torch.tensor([[11, 12, 13]]), max_new_tokens=2, min_new_tokens=2, do_sample=False)
    assert replies == [0] * (len(replies) // 2) + [1] * (len(replies) // 2)


@pytest.mark.parametrize("method", ["add", lambda hidden, site: hidden - site.strength * (site.layer == 2)])
def test_blocks_below_the_edit_multiply_once_for_all_strengths(method):
    engine, seen = tiny_engine(tiny_model()), {0: [], 2: []}
    steering = Steering(engine.network, random_direction(layer=2), method)
    in_order(engine.generate(mixed_rows()[:1], steering, Decoding(1, ())))  # The checks come first.
    for block, sizes in seen.items():
        layer = engine.network.blocks[block].mlp.up_proj
        layer.forward = lambda x, s=sizes, plain=layer.forward: s.append(len(x)) or plain(x)
    rows = [Row(random_tokens(9, 0), strength) for strength in (0, 1e-3, 2e-3)]
    in_order(engine.score([[Request(tokens, (20,), strength)] for tokens, strength, _ in rows], steering))
    in_order(engine.generate(rows, steering, Decoding(3, ())))
    assert (set(seen[0]), set(seen[2])) == ({1}, {3})
    assert hook_count(engine.network.model) == 0


def test_twins_that_the_prompt_edit_parted_are_not_joined_in_the_reply():
    """An edit that is over by the first step has still changed the cache of every block above it."""
    engine = tiny_engine(tiny_model())
    direction = random_direction(layer=1)

    def on_prompt(hidden, site):
        return hidden - site.strength * site.is_prompt * direction.vector * (site.layer == 1)

    steering = Steering(engine.network, direction, on_prompt)
    rows = [Row(random_tokens(9, 0), strength) for strength in (0, 0.5)]
    with torch.no_grad():
        found = []
        for path in (RaggedDecoder, PlainDecoder):
            decoder = path(engine.network, steering, rows, 2, Room(2))
            found.append([decoder.admit(), decoder.step([20, 20])])
    torch.testing.assert_close(*found, atol=3e-4, rtol=0)
    assert (found[0][1][0] - found[0][1][1]).abs().max() > 0.01


def test_a_multimodal_model_is_steered_in_its_text_blocks(caplog):
    model = tiny_multimodal()
    engine = tiny_engine(model)
    assert_plain(engine, model.model.language_model.layers, RaggedDecoder, caplog)
    assert_records_plainly(engine, model.model.language_model.layers)


@pytest.mark.parametrize("family", ["llama", "rwkv"])
def test_fast_linear_layers_equal_plain_ones(family, caplog):
    # RWKV rescales its weights in its first pass.
    model = tiny_model(
        family,
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=3,
        rescale_every=2,
        attention_bias=True,
    )
    for name, parameter in model.named_parameters():
        if family == "rwkv" and parameter.ndim == 2:
            torch.nn.init.normal_(parameter, std=0.05)
        elif "proj" in name:
            torch.nn.init.normal_(parameter, std=0.03)
    engine = tiny_engine(model)
    engine.path()
    assert engine._linears.weights or not torch.backends.mkldnn.is_available()
    _, _, blocks, path = FAMILIES[family]
    assert_plain(engine, model.get_submodule(blocks), path, caplog)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("check", [assert_generates_plainly, assert_scores_plainly])
def test_longrope_is_batched_only_below_its_threshold(check, caplog):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "factor": 4.0}
    model = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=24)
    engine, direction = tiny_engine(model), random_direction()
    steering = Steering(engine.network, direction)

    def plainly(row):
        return hooked(model.model.layers, ablation(direction.vector, row.strength))

    check(engine, steering, plainly)
    assert engine.path(steering, 24) is RaggedDecoder
    assert PlainDecoder.description not in caplog.text
    crossing, past = Row(random_tokens(23, 5), 1.0), Row(random_tokens(30, 6), 0.5)
    check(engine, steering, plainly, [crossing, past, *mixed_rows()[:3]])
    assert caplog.text.count(PlainDecoder.description) == 1


def test_a_long_row_does_not_set_the_attention_temperature_of_short_ones():
    sizes = {"head_dim": 8, "intermediate_size_mlp": 32, "moe_layers": [], "no_rope_layer_interval": 2}
    engine = tiny_engine(tiny_model("llama4_text", floor_scale=32, attn_scale=5.0, **sizes))
    rows = [Row(random_tokens(40, 6)), *mixed_rows()]
    assert_generates_plainly(engine, None, lambda row: nullcontext(), rows)
    assert engine.path(None, 31) is not PlainDecoder


@pytest.mark.parametrize(("kind", "path"), [("lora", RaggedDecoder), ("prompt", PlainDecoder)])
def test_a_saved_adapter(kind, path, tiny_folder, tmp_path, caplog):
    base = tiny_model()
    base.name_or_path = tiny_folder
    adapted = with_adapter(base, kind)
    adapted.save_pretrained(tmp_path)  # With no tokenizer, as adapters usually are.
    engine, tokens = load(tmp_path, ModelOptions()).engine, random_tokens(5, 0)
    torch.testing.assert_close(engine.logits(Row(tokens), None), plain_logits(adapted, tokens))
    assert not torch.allclose(plain_logits(adapted, tokens), plain_logits(tiny_model(), tokens), atol=0.01)
    blocks = engine.network.model.get_base_model().model.layers
    assert_plain(engine, blocks, path, caplog)
    assert_records_plainly(engine, blocks)


def test_disk_offload(tiny_folder, caplog):
    on_disk = ["model.embed_tokens", "model.layers.1", "model.layers.2", "lm_head"]
    in_memory = ["model.layers.0", "model.layers.3", "model.norm", "model.rotary_emb"]
    device_map = dict.fromkeys(on_disk, "disk") | dict.fromkeys(in_memory, "cpu")
    engine, tokens = load(tiny_folder, ModelOptions(device_map=device_map)).engine, random_tokens(5, 0)
    blocks = engine.network.model.model.layers
    assert blocks[1].mlp.up_proj.weight.is_meta
    torch.testing.assert_close(engine.logits(Row(tokens), None), plain_logits(tiny_model(), tokens))
    assert_plain(engine, blocks, RaggedDecoder, caplog)


def test_xlm_needs_its_blocks_named(caplog):
    model = tiny_model("xlm", **XLM)
    with pytest.raises(ModelError, match=r"--blocks.*transformer\.layer_norm2"):
        tiny_engine(model)
    engine = tiny_engine(model, blocks="transformer.layer_norm2")
    assert_plain(engine, model.transformer.layer_norm2, PlainDecoder, caplog)


def test_a_wrong_path_of_blocks_is_refused():
    with pytest.raises(ModelError, match=r"one of: model\.layers"):
        tiny_engine(blocks="model.blocks")
    model = tiny_model()
    model.unused = torch.nn.ModuleList([torch.nn.Identity()])
    with pytest.raises(ModelError, match="do not pass on a stream"):
        tiny_engine(model, blocks="unused")


def test_a_model_that_reads_ahead_is_refused():
    with pytest.raises(ModelError, match="reads ahead"):
        tiny_engine(tiny_model("bert"))
