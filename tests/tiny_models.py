"""Tiny random models, with a tokenizer that is trained on the spot and so needs no download."""

from functools import cache

import torch
from tokenizers import ByteLevelBPETokenizer, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from overrefusal import Direction
from overrefusal.harness.model.loading import ModelOptions, load
from overrefusal.manifest import load_split

VOCABULARY = 1024
HIDDEN = 32
SPECIAL = ["<pad>", "<s>", "</s>", "<user>", "<assistant>", "<system>", "<think>", "</think>"]
# Like Llama's, the template writes the BOS that the tokenizer also adds.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% if enable_thinking %}<think>{% endif %}{% endif %}"
)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@cache
def _trained():
    tokenizer = ByteLevelBPETokenizer()
    texts = [row["text"] for row in load_split("prose").rows] + ["Answer: A B C D"] * 50
    tokenizer.train_from_iterator(
        texts, VOCABULARY, min_frequency=1, special_tokens=SPECIAL, show_progress=False
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer._tokenizer


def tiny_tokenizer(template=TEMPLATE):
    return PreTrainedTokenizerFast(
        tokenizer_object=_trained(),
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template,
    )


def tiny_model(family="llama", **changes):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | changes)).eval()


def random_direction(layer=2, seed=0, hidden=HIDDEN):
    return Direction({layer: torch.randn(hidden, generator=torch.Generator().manual_seed(seed))}, (layer,))


def tiny_engine(model=None, **options):
    return load(model or tiny_model(), ModelOptions(**options), tiny_tokenizer()).engine


def tiny_multimodal():
    vision = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2, "image_size": 16}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=SIZES | {"head_dim": 8, "sliding_window": 5, "tie_word_embeddings": False},
        # As deep as the text model and larger, so that size alone would pick the wrong blocks.
        vision_config=vision | {"patch_size": 8, "num_hidden_layers": SIZES["num_hidden_layers"]},
        mm_tokens_per_image=4,
        initializer_range=0.2,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).eval()


def with_adapter(model, kind):
    import peft

    config = {
        "lora": peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=8, init_lora_weights=False),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }[kind]
    torch.manual_seed(1)
    return peft.get_peft_model(model, config).eval()
