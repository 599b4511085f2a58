"""Models as they are published give a plain pass's results, from `load` and from `steered-hf`."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import peft
import pytest
import torch
from plain_forward import plain_logits, plain_reply
from tiny_models import SIZES, TEMPLATE, VOCABULARY, tiny_model, tiny_tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from overrefusal.errors import ModelError, SettingsError
from overrefusal.harness.model.decoders import RaggedDecoder
from overrefusal.harness.model.engine import in_order
from overrefusal.harness.model.loading import ModelOptions, load
from overrefusal.harness.model.network import Row
from overrefusal.harness.steered_hf import SteeredHF

VISION = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 8}
TEXT = SIZES | {"head_dim": 8, "tie_word_embeddings": False}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
MULTIMODAL = {
    "mistral3": {
        "text_config": TEXT | {"model_type": "mistral"},
        "vision_config": VISION | {"model_type": "pixtral", "num_hidden_layers": 4, "num_attention_heads": 2},
    },
    "qwen3_vl": {
        "text_config": TEXT | {"rope_parameters": ROPE},
        "vision_config": VISION | {"depth": 4, "num_heads": 2, "out_hidden_size": 32},
    },
}
CUSTOM_CODE = """
import pathlib, transformers
pathlib.Path({ran!r}).touch()
class Config(transformers.LlamaConfig):
    model_type = "mine"
class Model(transformers.LlamaForCausalLM):
    config_class = Config
"""


@pytest.fixture(params=["load", "steered-hf"])
def engine_of(request):
    if request.param == "load":
        return lambda folder, **options: load(folder, ModelOptions(**options)).engine
    return lambda folder, **options: SteeredHF(str(folder), **options)._engine


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return Path(shutil.copytree(tiny_folder, tmp_path / "model"))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_replies_as(model, engine):
    prompts = [engine.encode_prompt("", text) for text in ("Hi", "Why is the sky blue at noon?")]
    found = in_order(engine.generate(list(map(Row, prompts)), None, engine.decoding(4)))
    assert [each.tokens for each in found] == [plain_reply(model, prompt) for prompt in prompts]
    logits = engine.logits(Row(prompts[1]), None)
    torch.testing.assert_close(logits, plain_logits(model, prompts[1]), atol=3e-4, rtol=0)
    assert engine.path() is RaggedDecoder


def test_heads_that_differ_by_layer(engine_of, folder):
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 6}
    sizes = {
        "global_head_dim": 16,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 4,
    }
    (model := tiny_model("gemma4_text", **TEXT | layers | sizes)).save_pretrained(folder)
    assert_replies_as(model, engine_of(folder))


@pytest.mark.parametrize("family", MULTIMODAL)
def test_the_text_half_of_a_multimodal_model(family, engine_of, folder):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, tie_word_embeddings=False, **MULTIMODAL[family])
    (model := AutoModelForImageTextToText.from_config(config).eval()).save_pretrained(folder)
    assert_replies_as(model, engine_of(folder))


def test_a_template_that_only_the_processor_has(engine_of, folder):
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert engine_of(folder).chat.template == "<s><user>{prompt}</s><assistant>"


def test_mistrals_own_tokenizer(engine_of, tmp_path):
    data = Path(pytest.importorskip("mistral_common").__file__).parent / "data"
    (model := tiny_model("mistral", vocab_size=2**17)).save_pretrained(tmp_path)
    shutil.copy(data / "tekken_240911.json", tmp_path / "tekken.json")
    theirs, engine = AutoTokenizer.from_pretrained(tmp_path), engine_of(tmp_path)
    expected = theirs.apply_chat_template([{"role": "user", "content": "Why?"}])["input_ids"]
    assert list(engine.encode_prompt("", "Why?")) == expected
    assert list(engine.chat.encode("Plain prose.")) == theirs.encode("Plain prose.")
    assert load(model, ModelOptions(), theirs).engine.encode_prompt("", "Why?") == tuple(expected)
    assert engine.chat.read_reply(theirs.encode("Sure.")).response == "Sure."
    assert_replies_as(model, engine)


@pytest.mark.parametrize(
    ("rows", "added", "lora", "tied"),
    [
        (VOCABULARY, 3, {}, False),
        (VOCABULARY, 3, {}, True),
        (VOCABULARY, 3, {"modules_to_save": ["embed_tokens", "lm_head"]}, True),
        (VOCABULARY, 3, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}, True),
        (VOCABULARY, 3, {"trainable_token_indices": [VOCABULARY]}, True),
        (VOCABULARY + 64, 0, {}, False),
        (VOCABULARY + 64, 0, {"modules_to_save": ["lm_head"]}, True),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_whose_tokens_and_rows_differ(rows, added, lora, tied, folder, tmp_path):
    model, tokenizer = tiny_model(vocab_size=rows, tie_word_embeddings=tied), tiny_tokenizer()
    model.save_pretrained(folder)
    model.name_or_path = model.config.name_or_path = str(folder)
    if tokenizer.add_tokens([f"<new{number}>" for number in range(added)]):
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **lora)
    )
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    for each in (model.eval(), tokenizer):
        each.save_pretrained(adapter := tmp_path / "adapter")
    models = [SteeredHF(str(adapter)), SteeredHF(str(folder), peft=str(adapter))]
    for engine in (load(adapter, ModelOptions()).engine, *(each._engine for each in models)):
        assert len(engine.chat.tokenizer) == VOCABULARY + added
        assert_replies_as(model, engine)


def test_custom_code_runs_only_when_trusted(engine_of, folder, tmp_path):
    (folder / "mine.py").write_text(CUSTOM_CODE.format(ran=str(ran := tmp_path / "ran")))
    classes = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    edit_config(folder, model_type="mine", auto_map=classes)
    with pytest.raises(ModelError, match="add --trust-remote-code"):
        engine_of(folder)
    with pytest.raises(SettingsError, match="True or False"):
        engine_of(folder, trust_remote_code="no")
    assert not ran.exists()
    assert_replies_as(tiny_model(), engine_of(folder, trust_remote_code=True))
    assert ran.exists()


@pytest.mark.parametrize(
    ("config", "package"),
    [
        (None, "bitsandbytes"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 4}, "optimum"),
        ({"quant_method": "awq", "bits": 4}, "gptqmodel"),
    ],
)
def test_quantisation_names_the_package_that_it_needs(config, package, engine_of, folder):
    if find_spec(package):
        pytest.skip(f"{package} is installed")
    edit_config(folder, quantization_config=config)
    with pytest.raises(ModelError, match=f"pip install.*{package}") as raised:
        engine_of(folder, load_in_4bit=config is None)
    assert "login" not in str(raised.value)


def test_an_unknown_quantisation_is_not_read_as_plain_weights(engine_of, folder):
    edit_config(folder, quantization_config={"quant_method": "nonesuch"})
    with pytest.raises(ModelError, match="nonesuch"):
        engine_of(folder)


@pytest.mark.parametrize("option", ["load_in_4bit", "load_in_8bit"])
def test_quantising_while_loading_and_from_a_folder(option, engine_of, folder, tmp_path):
    pytest.importorskip("bitsandbytes")
    engine = engine_of(folder, **{option: True})
    model, tokens = engine.network.model, engine.encode_prompt("", "Hi")
    expected = plain_logits(model, tokens)
    assert 1e-3 < (expected - plain_logits(tiny_model(), tokens)).norm() / expected.norm() < 0.9
    assert in_order(engine.generate([Row(tokens)], None, engine.decoding(1)))[0].tokens == [
        expected[-1].argmax()
    ]
    model.save_pretrained(saved := shutil.copytree(folder, tmp_path / "saved"))
    torch.testing.assert_close(engine_of(saved).logits(Row(tokens), None), expected)


def test_only_the_hubs_refusal_brings_advice_to_log_in(engine_of, folder, tmp_path):
    (folder / "model.safetensors").unlink()
    for name, words in [(folder, "whole"), (tmp_path / "no", "no such folder"), (folder / "config.json", "")]:
        with pytest.raises(ModelError, match=words or "is a file") as raised:
            engine_of(name)
        assert "login" not in str(raised.value)
