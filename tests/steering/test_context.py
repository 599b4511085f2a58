"""`steer`, around the user's own calls of the model."""

import math
from dataclasses import replace

import pytest
import torch
from plain_forward import hook_count, hooked, plain_logits, random_tokens
from tiny_models import (
    HIDDEN,
    random_direction,
    tiny_engine,
    tiny_model,
    tiny_multimodal,
    tiny_tokenizer,
    with_adapter,
)

from overrefusal import steer
from overrefusal.errors import SettingsError, VectorError
from overrefusal.harness.model.engine import in_order
from overrefusal.harness.model.network import Row
from overrefusal.harness.steering.direction import Gate
from overrefusal.harness.steering.edit import Steering
from overrefusal.harness.steering.methods import BUILT_IN

DIRECTION = random_direction()
PROMPTS = [(1, *random_tokens(count, count)) for count in (4, 8, 6)]
NEW = 3
MODELS = {
    "llama": tiny_model,
    "opt": lambda: tiny_model("opt", ffn_dim=64, init_std=0.2),
    "multimodal": tiny_multimodal,
    "lora": lambda: with_adapter(tiny_model(), "lora"),
}


def padded(prompts):
    width = max(map(len, prompts))
    tokens = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts])
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def generated(model, prompts, **options):
    outputs = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    return model.generate(**padded(prompts), max_new_tokens=NEW, do_sample=False, **outputs, **options)


def assert_added(model, output, prompts, alphas, where=lambda is_reply: True):
    """Each step's logits are those of a plain pass over that row, with the vector taken away once."""
    [block] = [m for name, m in model.named_modules() if name.endswith("layers.1") and "vision" not in name]
    for row, (prompt, alpha) in enumerate(zip(prompts, alphas, strict=True)):
        tokens = [*prompt, *output.sequences[row, -NEW:-1].tolist()]
        shift = alpha * where((torch.arange(len(tokens)) >= len(prompt))[:, None]) * DIRECTION.vector
        with hooked([block], lambda hidden, _, shift=shift: hidden - shift):
            expected = plain_logits(model, tokens)[-NEW:]
        torch.testing.assert_close(torch.stack(output.logits)[:, row], expected, atol=2e-4, rtol=0)


def only_replies(hidden, site):
    return hidden - site.strength * site.is_reply * site.direction.vector * (site.layer == 2)


def only_prompts(hidden, site):
    return hidden - site.strength * site.is_prompt * site.direction.vector * (site.layer == 2)


@pytest.mark.parametrize("use_cache", [True, False])
def test_add_edits_every_row_and_position_once_after_earlier_work(use_cache):
    engine = tiny_engine()
    model = engine.network.model
    list(engine.generate([Row(PROMPTS[0], 1.0)], Steering(engine.network, DIRECTION), engine.decoding(2)))
    with steer(model, DIRECTION, 3, "add"):
        generated(model, PROMPTS[:2])
    with steer(model, DIRECTION, 2, "add"):
        output = generated(model, PROMPTS, use_cache=use_cache)
    assert_added(model, output, PROMPTS, [2] * 3)


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_prompt_and_reply_are_told_apart_call_after_call(name, use_cache):
    model, batches = MODELS[name](), [PROMPTS, [(1,)]]
    for method, where in [(only_replies, lambda is_reply: is_reply), (only_prompts, torch.logical_not)]:
        with steer(model, DIRECTION, 2, method):
            outputs = [generated(model, prompts, use_cache=use_cache) for prompts in batches]
        for output, prompts in zip(outputs, batches, strict=True):
            assert_added(model, output, prompts, [2] * len(prompts), where)


def test_beam_search_is_steered_alike_with_and_without_a_cache():
    model = tiny_model()
    with steer(model, DIRECTION, 2, only_replies):
        cached, uncached = (generated(model, PROMPTS, num_beams=3, use_cache=k) for k in (True, False))
    torch.testing.assert_close(cached.logits, uncached.logits, atol=2e-4, rtol=0)


def test_an_exception_leaves_the_plain_model():
    model = tiny_model()
    before = plain_logits(model, PROMPTS[0])
    with pytest.raises(KeyError), steer(model, DIRECTION):
        assert not torch.allclose(plain_logits(model, PROMPTS[0]), before, atol=0.01)
        raise KeyError
    assert hook_count(model) == 0
    assert plain_logits(model, PROMPTS[0]).equal(before)


def test_steering_goes_on_after_a_failed_pass():
    model = tiny_model()
    with steer(model, DIRECTION, 2, only_replies):
        with pytest.raises(IndexError):
            plain_logits(model, [10**6])
        output = generated(model, PROMPTS)
    assert_added(model, output, PROMPTS, [2] * 3, lambda is_reply: is_reply)


def test_alpha_0_is_the_plain_model():
    model = tiny_model()
    with steer(model, DIRECTION, 0):
        found = plain_logits(model, PROMPTS[0])
    assert found.equal(plain_logits(model, PROMPTS[0]))


@pytest.mark.parametrize("alpha", [math.nan, math.inf, "strong", None, True])
def test_a_strength_that_is_no_number(alpha):
    with pytest.raises(SettingsError, match="not a finite number"), steer(tiny_model(), DIRECTION, alpha):
        pass


def test_a_file_brings_its_method(tmp_path):
    model = tiny_model()
    replace(DIRECTION, method="add").save(path := tmp_path / "v.safetensors")
    with steer(model, path):
        output = generated(model, PROMPTS)
    assert_added(model, output, PROMPTS, [1] * 3)


def gated_for(model):
    """A direction whose gate is shut for one of the prompts, and which that is."""
    weights = torch.randn(5, 2, HIDDEN, generator=torch.Generator().manual_seed(2))
    scores = [float((states * weights).sum()) for states in in_order(tiny_engine(model).activations(PROMPTS))]
    gate = Gate(weights[None], (sum(sorted(scores)[-2:]) / 2,))
    return replace(DIRECTION, gate=gate, method="gated", centres={2: -5 * DIRECTION.vector}), scores.index(
        max(scores)
    )


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_gated_steers_only_rows_whose_unsteered_prompt_opens_the_gate(name, use_cache):
    model = MODELS[name]()
    direction, shut = gated_for(model)
    with steer(model, direction, 2, tokenizer=tiny_tokenizer()):
        output, alone = (generated(model, p, use_cache=use_cache) for p in (PROMPTS, [PROMPTS[shut]]))
    assert_added(model, alone, [PROMPTS[shut]], [0])
    with steer(model, direction, 2, BUILT_IN["gated"]):  # The same edit, with no gate.
        always = torch.stack(generated(model, PROMPTS).logits)
    never = torch.stack(generated(model, PROMPTS).logits)
    assert (always - never).abs().amax((0, 2)).min() > 0.01
    always[:, shut] = never[:, shut]
    torch.testing.assert_close(torch.stack(output.logits), always, atol=2e-4, rtol=0)


def test_a_gate_refuses_what_it_cannot_read():
    model = tiny_model()
    direction, _ = gated_for(model)
    tokens = torch.tensor([PROMPTS[0]])
    with steer(model, direction, tokenizer=tiny_tokenizer()):
        with pytest.raises(SettingsError, match="token ids"):
            model(inputs_embeds=model.model.embed_tokens(tokens))
        with pytest.raises(SettingsError, match="whole prompt"):
            model(tokens, cache=model(tokens, use_cache=True).cache)
    with pytest.raises(VectorError, match="another size"), steer(tiny_model(num_hidden_layers=3), direction):
        pass
