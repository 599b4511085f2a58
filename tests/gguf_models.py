"""A Llama or granite model as a GGUF file, for `llama-server`. conda-forge's llama.cpp has no converter.

python tests/gguf_models.py ibm-granite/granite-4.0-350m granite.gguf
"""

import json
import sys

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def write_gguf(name, path):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
        AutoTokenizer.from_pretrained(name),
    )
    config, is_granite = model.config, "granite" in model.config.model_type
    writer = gguf.GGUFWriter(path, "granite" if is_granite else "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if is_granite:
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    _add_tokenizer(writer, tokenizer, config.vocab_size, "dbrx" if is_granite else "smollm")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, tensor in _as_llama(model):
        writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer, tokenizer, size, splitting):
    special = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list([tokenizer.convert_ids_to_tokens(id) or f"[unused {id}]" for id in range(size)])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if id in special else gguf.TokenType.NORMAL for id in range(size)]
    )
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


def _as_llama(model):
    heads = {"q_proj": model.config.num_attention_heads, "k_proj": model.config.num_key_value_heads}
    for key, parameter in model.named_parameters():
        tensor, part = parameter.detach(), key.split(".")[-2]
        if part in heads:  # llama.cpp rotates neighbouring pairs, where transformers rotates halves.
            yield key, tensor.unflatten(0, (heads[part], 2, -1)).transpose(1, 2).reshape(tensor.shape)
        elif part == "input_linear":
            for name, half in zip(("gate_proj", "up_proj"), torch.chunk(tensor, 2), strict=True):
                yield key.replace("shared_mlp.input_linear", f"mlp.{name}"), half
        else:
            yield key.replace("shared_mlp.output_linear", "mlp.down_proj"), tensor


if __name__ == "__main__":
    write_gguf(*sys.argv[1:])
