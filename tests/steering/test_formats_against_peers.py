"""A file steers our way exactly as it does in the tool that it was made for."""

import copy
import json

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from overrefusal.harness.steering import steer
from overrefusal.harness.steering.formats import read_vector

WIDTH, BLOCKS = 16, 4
TOKENS = torch.tensor([[1, 5, 9, 2, 7], [3, 3, 8, 4, 6]])
VECTORS = torch.randn(BLOCKS, WIDTH, generator=torch.Generator().manual_seed(0)) / 10


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 32}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=BLOCKS, initializer_range=0.2, **sizes)).eval()


@torch.no_grad()
def assert_same_steering(model, direction, alpha, theirs):
    with steer(model, direction, alpha):
        torch.testing.assert_close(model(TOKENS).logits, theirs, atol=1e-5, rtol=0)
    assert (model(TOKENS).logits - theirs).abs().max() > 0.01


def hook(action, coefficient, row):
    return {"steering_vector": VECTORS[row], "steering_coefficient": coefficient, "action": action}


@pytest.mark.parametrize(
    "hooks",
    [
        {"layers.1": hook("add", 3.0, 0)},
        {"layers.3": hook("add", -2.0, 1), "layers.0": {"steering_vector": VECTORS[:1], "action": "add"}},
        {f"layers.{block}": hook("clamp", 0, 0) for block in range(BLOCKS)},
        {"layers.0": hook("clamp", 0, 1), "layers.2": hook("clamp", 0, 2)},
    ],
    ids=["add", "add-at-both-ends", "clamp-everywhere", "clamp-two-vectors"],
)
def test_lm_eval(model, tmp_path, hooks):
    from lm_eval.models.hf_steered import SteeredModel

    torch.save(hooks, path := tmp_path / "v.pt")
    words = Tokenizer(WordLevel({"end": 0}, "end"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
    peer = SteeredModel(model, str(path), device="cpu", tokenizer=tokenizer)
    assert_same_steering(model, read_vector(path), 1.0, peer.forward(TOKENS).logits)


@pytest.mark.parametrize(("towards", "coefficient"), [("answer", 1.5), ("refusal", -1.5)])
def test_repeng(model, tmp_path, monkeypatch, towards, coefficient):
    monkeypatch.setattr("numpy.float_", float, raising=False)  # repeng 0.4 names it, and NumPy 2 dropped it.
    repeng = pytest.importorskip("repeng")
    control = repeng.ControlVector("llama", {block: VECTORS[block].numpy() for block in (3, 1)})
    control.export_gguf(path := tmp_path / "v.gguf")
    peer = repeng.ControlModel(copy.deepcopy(model), [3, 1])
    peer.set_control(control, coefficient)
    theirs = torch.cat([peer(row[None]).logits for row in TOKENS])  # Its batches need position ids.
    assert_same_steering(model, read_vector(path, towards=towards), 1.5, theirs)


def test_an_svec_is_added_to_the_input_of_its_block(model, tmp_path):
    """IBM's library is not on PyPI, so its rule is restated here."""
    directions = {block: VECTORS[block].tolist() for block in (0, 3)}
    (path := tmp_path / "v.svec").write_text(json.dumps({"model_type": "llama", "directions": directions}))
    peer = copy.deepcopy(model)
    for block in directions:
        peer.model.layers[block].register_forward_pre_hook(
            lambda _, inputs, vector=VECTORS[block]: (inputs[0] + 2 * vector, *inputs[1:])
        )
    assert_same_steering(model, read_vector(path, towards="answer"), 2.0, peer(TOKENS).logits)
