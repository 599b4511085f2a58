"""A string that changes whenever a model's replies could. Its parts are joined by `+`."""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import xxhash
from accelerate.utils import align_module_device, has_offloaded_params
from torch import Tensor, nn
from transformers.utils import cached_file, find_adapter_config_file

from overrefusal.harness.fingerprint import (
    STATE,
    OpaqueError,
    file_hash,
    fingerprint,
    tensor_bytes,
    unrepeatable,
)
from overrefusal.harness.model.source import base_of, loading_errors, model_name
from overrefusal.harness.settings import ModelOptions

MODEL_FILES = {".safetensors", ".bin", ".json", ".jinja", ".model", ".txt"}
CUSTOM_FILES = {".py", ".tiktoken"}
BOOKKEEPING = {"training", "name_or_path", "architectures", "dtype", "transformers_version", "hf_device_map"}
ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters")
HOOKING_LIBRARIES = ("accelerate", "peft", "transformers")
SAMPLE = "Tokens:  naïve 1234,\n\n你好 <s>"


def files_identity(name: str | Path, options: ModelOptions, tokenizer: Any = None) -> str:
    """What `load(name, options, tokenizer).revision` will be. It loads no weights."""
    parts = [revision_of(model_name(name), options.revision, options.trust_remote_code)]
    parts += [f"{options.quantisation_bits}bit"] if options.quantisation_bits else []
    tokenizer = getattr(options, "tokenizer", None) if tokenizer is None else tokenizer
    return "+".join(parts) + ("" if tokenizer is None else STATE + tokenizer_hash(tokenizer))


def revision_of(name: str, revision: str | None = None, custom_code: bool = False) -> str:
    """The Hub commit, or a hash of a local folder's files. An adapter adds its base's."""
    base = base_of(name, revision)
    with loading_errors(name):
        own = _own_revision(name, revision, MODEL_FILES | CUSTOM_FILES if custom_code else MODEL_FILES)
    return own + (f"+{revision_of(*base, custom_code)}" if base else "")


def memory_identity(model: Any, tokenizer: Any) -> str:
    """Of a model in memory: weights, buffers, config, hooks, each adapter's state, and the tokenizer."""
    weights, state, adapters = xxhash.xxh3_64(), [], []
    seen: set[int] = set()
    try:
        for module in model.modules():
            offloaded = has_offloaded_params(module)
            with align_module_device(module, "cpu") if offloaded else nullcontext():
                for parameter in module.parameters(recurse=False):
                    if offloaded or id(parameter) not in seen:
                        seen |= set() if offloaded else {id(parameter)}
                        weights.update(tensor_bytes(parameter))
                state.append(fingerprint(list(_state(module))))
            if type(module).__module__.startswith("peft."):
                adapters.append([getattr(module, name, None) for name in ADAPTER_STATE])
        config = _settings(model.config.to_dict())
        adapter = f"+adapter:{fingerprint(adapters)}" if adapters else ""
        rest = fingerprint([state, config, tokenizer_hash(tokenizer)])
    except OpaqueError as error:
        return unrepeatable(f"the model in memory cannot be told from another: {error}")
    return f"weights:{weights.hexdigest()}{adapter}{STATE}{rest}"


def tokenizer_hash(tokenizer: Any) -> str:
    vocabulary = xxhash.xxh3_64_hexdigest(ascii(sorted(tokenizer.get_vocab().items())).encode())
    return fingerprint(
        [vocabulary, getattr(tokenizer, "chat_template", None), list(tokenizer.encode(SAMPLE))]
    )


def _own_revision(name: str, revision: str | None, suffixes: set[str]) -> str:
    if Path(name).is_dir():
        files = sorted(path for path in Path(name).iterdir() if path.suffix in suffixes and path.is_file())
        return f"files:{file_hash(*files)}"
    config = find_adapter_config_file(name, revision=revision) or cached_file(
        name, "config.json", revision=revision
    )
    return Path(config).parent.name


def _state(module: nn.Module) -> Iterator[object]:
    """All but the parameters' numbers."""
    yield type(module)
    yield dict(module.named_buffers(recurse=False))
    for parameter in module.parameters(recurse=False):
        if scales := getattr(parameter, "quant_state", None):  # bitsandbytes keeps them beside the weights.
            yield scales.as_dict()
    yield _settings({name: value for name, value in vars(module).items() if _is_plain(value)})
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        if not str(getattr(hook, "__module__", "")).startswith(HOOKING_LIBRARIES):
            yield hook
    forward = vars(module).get("_old_forward", vars(module).get("forward"))
    if forward is not None:
        yield getattr(forward, "__func__", forward)


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | Tensor | None)


def _settings(values: dict[Any, Any]) -> dict[str, Any]:
    """Without what saving, moving or running a model changes."""
    kept = {str(name): value for name, value in values.items() if name not in BOOKKEEPING}
    return {
        name: _settings(value) if isinstance(value, dict) else value
        for name, value in sorted(kept.items())
        if not name.startswith("_")
    }
