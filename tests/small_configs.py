"""Shrinking any family's default config by what its fields are called, with no entry for the family."""

import re

import torch
from tiny_models import VOCABULARY
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto import modeling_auto

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
FAMILIES = sorted({*CAUSAL, *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})
MOST_PARAMETERS = 30_000_000
LAYERS = 4
# The first pattern that matches a whole-number field decides it.
SMALL = {
    r".*vocab_size.*": VOCABULARY,
    r"pad_(token_id|index)": 0,
    r"bos_(token_id|index)|decoder_start_token_id": 1,
    r"eos_(token_id|index)": 2,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
    r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(de|en)coder_layers|depth|num_blocks": LAYERS,
    r"(out_|word_embed_proj_)?(hidden_size|dim)|d_model|n_embd|emb(ed|edding)?_(dim|size)": 32,
    r"indexer_kv_heads": 1,
    r"index_topk": 16,
    r"text_hidden_size|attention_hidden_size": 32,
    r"mamba_n_heads|mamba_num_heads": 8,
    r"(.*_)?(heads|n_head)": 4,
    r"qk_head_dim": 16,
    r".*head_(dim|size)|d_head|kv_channels|rotary_dim|mamba_d_head": 8,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|d_inner|n_inner|d_ff|dff|d_ssm)": 64,
    r".*(lora_rank|state_size|d_state|chunk_size|per_layer_input)": 8,
    r".*(per_tok|per_token|top_k|topk)": 2,
    r".*(n_groups?|topk_group|first_k_dense_replace|shared_experts)": 1,
    r".*experts": 4,
}
UNSET = {"head_dim": 8, "num_key_value_heads": 4, "sliding_window": 14, "num_experts_per_tok": 2}
UNSET |= {"n_routed_experts": 4, "n_shared_experts": 1, "moe_k": 2, "num_heads": 8}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
EXTRAS = (
    {},
    UNSET | {"rope_parameters": ROPE, "partial_rotary_factor": 1.0},
    UNSET | {"head_dim": 16},
    UNSET,
)
"""Tried in turn, on the fields that a config has: some defaults are unset, or tied to the real head size."""


class CannotBuildError(Exception):
    pass


def small_model(family):
    """Raises `CannotBuildError` unless transformers itself can run the result on text."""
    for extra in EXTRAS:
        try:
            return _built(family, extra)
        except Exception as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"
    raise CannotBuildError(cause)


def _built(family, extra):
    auto = AutoModelForCausalLM if family in CAUSAL else AutoModelForImageTextToText
    default = AutoConfig.for_model(family)
    config = type(default)(**_shrunk(default, extra))
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        logits = model(input_ids=torch.arange(20, 60)[None], use_cache=False).logits
    if logits.ndim != 3 or logits.isnan().any() or not logits[0, -1].std():
        raise ValueError("its logits mean nothing")
    return model


def _shrunk(config, extra):
    fields = {name: value for name, value in config.to_dict().items() if not name.startswith("_")}
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in fields.items():
        if isinstance(part := vars(config).get(name), PreTrainedConfig):
            fields[name] = _shrunk(part, extra)
        elif isinstance(value, list) and len(value) == depth:
            fields[name] = [*value[: LAYERS - 1], next((v for v in value if v != value[0]), value[-1])]
        elif type(value) is int and value > 0:
            fields[name] = next((n for pattern, n in SMALL.items() if re.fullmatch(pattern, name)), value)
    # Larger weights, so that a wrong mask or position shows. Tied ones would repeat the last token.
    chosen = {"initializer_range": 0.2, "tie_word_embeddings": False, "is_decoder": True, "causal": True}
    fields.pop("per_layer_config", None)
    return fields | {name: value for name, value in (chosen | extra).items() if name in fields}
