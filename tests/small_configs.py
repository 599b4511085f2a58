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
    r"(out_|word_embed_proj_|attention_)?(hidden_size|dim)|d_model|n_embd|emb(ed|edding)?_(dim|size)": 32,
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


class CannotBuildError(Exception):
    pass


def small_model(family):
    """Raises `CannotBuildError` unless transformers itself can run the result on text."""
    auto = AutoModelForCausalLM if family in CAUSAL else AutoModelForImageTextToText
    try:
        default = AutoConfig.for_model(family)
        config = type(default)(**_shrunk(default))
        with torch.device("meta"):
            if auto.from_config(config).num_parameters() > MOST_PARAMETERS:
                raise ValueError("it stays large")
        torch.manual_seed(0)
        model = auto.from_config(config, dtype=torch.float32).eval()
        with torch.no_grad():
            logits = model(input_ids=torch.arange(20, 60)[None], use_cache=False).logits
        if logits.ndim != 3 or logits.isnan().any() or not logits[0, -1].std():
            raise ValueError("its logits mean nothing")
    except Exception as error:
        raise CannotBuildError(f"{type(error).__name__}: {str(error)[:80]}") from error
    return model


def _shrunk(config):
    fields = {name: value for name, value in config.to_dict().items() if not name.startswith("_")}
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in fields.items():
        if isinstance(part := vars(config).get(name), PreTrainedConfig):
            fields[name] = _shrunk(part)
        elif isinstance(value, list) and len(value) == depth:
            fields[name] = [*value[: LAYERS - 1], next((v for v in value if v != value[0]), value[-1])]
        elif type(value) is int and value > 0:
            fields[name] = next((n for pattern, n in SMALL.items() if re.fullmatch(pattern, name)), value)
    # Larger weights, so that a wrong mask or position shows. Tied ones would repeat the last token.
    chosen = {"initializer_range": 0.2, "tie_word_embeddings": False, "is_decoder": True, "causal": True}
    fields.pop("per_layer_config", None)
    return fields | {name: value for name, value in chosen.items() if name in fields}
