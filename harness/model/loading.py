"""Loading a model, with a device and a dtype that suit the machine."""

import json
import shutil
import tempfile
import warnings
import weakref
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file, find_adapter_config_file

from overrefusal.errors import ModelError, SettingsError
from overrefusal.harness.model.blocks import refuse_encoder_decoder
from overrefusal.harness.model.chat import Chat
from overrefusal.harness.model.engine import Engine
from overrefusal.harness.model.ranks import Ranks
from overrefusal.harness.settings import ModelOptions

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
SHORT_DTYPES = {
    "fp32": "float32",
    "float": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
}
MODEL_FILES = {".safetensors", ".bin", ".json", ".jinja", ".model", ".txt"}


@dataclass(frozen=True)
class Loaded:
    engine: Engine
    name: str
    revision: str


def choose_device(name: str | None) -> torch.device:
    if name in (None, "auto"):
        return torch.device(f"cuda:{Ranks.local_rank()}" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(str(name))
        if device == torch.device("cuda"):
            device = torch.device("cuda", Ranks.local_rank())
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SettingsError(
            f"This machine has no device {name!r}. Use --device cpu, or leave it out."
        ) from error
    return device


def choose_dtype(name: Any, device: torch.device) -> torch.dtype:
    if name in (None, "auto"):
        return torch.bfloat16 if device.type == "cuda" and torch.cuda.is_bf16_supported() else torch.float32
    name = str(name).removeprefix("torch.")
    if (dtype := DTYPES.get(SHORT_DTYPES.get(name, name))) is None:
        raise SettingsError(f"Unknown dtype {name!r}. Use auto, {', '.join(DTYPES)}.")
    return dtype


def read_config(name: str, **options: Any) -> Any:
    """The config, or one message on why this is no causal model. An adapter gives its base model's."""
    if base := _base_of(name, options.get("revision")):
        return read_config(base.name, revision=base.revision)
    try:
        config = AutoConfig.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise cannot_load(name, error) from error
    refuse_encoder_decoder(config, name)
    return config


class _Base(NamedTuple):
    name: str
    revision: str | None


def _base_of(name: str, revision: str | None) -> _Base | None:
    """The model that this one adapts, if it is a PEFT adapter with no base weights of its own."""
    try:
        path = find_adapter_config_file(name, revision=revision)
        if path is None or (Path(name) / "config.json").is_file():
            return None
        config = json.loads(Path(path).read_bytes())
        if not config.get("base_model_name_or_path"):
            raise ValueError("adapter_config.json has no base_model_name_or_path")
    except (OSError, ValueError) as error:
        raise cannot_load(name, error) from error
    return _Base(config["base_model_name_or_path"], config.get("revision"))


def load(model: Any, options: ModelOptions, tokenizer: Any = None) -> Loaded:
    """Load a Hub model or a local folder, or take a model that is already in memory."""
    if isinstance(model, str | Path):
        name = str(model)
        model, revision = _load_weights(name, options), revision_of(name, options.revision)
    else:
        name, revision = model.config.name_or_path or type(model).__name__, weights_hash(model)
    chat = chat_for(name, options, tokenizer)
    return Loaded(Engine(model, chat, blocks=options.blocks, batch_size=options.batch_size), name, revision)


def chat_for(name: str, options: ModelOptions, tokenizer: Any = None) -> Chat:
    try:
        if tokenizer is None:
            tokenizer = AutoTokenizer.from_pretrained(name, revision=options.revision)
        if not tokenizer.encode("a", add_special_tokens=False):
            raise ValueError("its files are missing")
    except (OSError, ValueError) as error:
        if base := _base_of(name, options.revision):  # Most adapters are saved without one.
            return chat_for(base.name, replace(options, revision=base.revision))
        raise ModelError(
            f"Cannot load a tokenizer for {name}: {str(error).splitlines()[0]}. "
            "Save one beside the weights, or pass `tokenizer=` in Python."
        ) from error
    return Chat(tokenizer, options.system_prompt, options.template_arguments, options.think_end_token)


def revision_of(name: str, revision: str | None = None) -> str:
    """The Hub commit that was loaded, or a hash of a local folder's files. An adapter adds its base's."""
    base = _base_of(name, revision)
    return _own_revision(name, revision) + (f"+{revision_of(*base)}" if base else "")


def _own_revision(name: str, revision: str | None) -> str:
    if Path(name).is_dir():
        digest = xxhash.xxh3_64()
        for path in sorted(path for path in Path(name).iterdir() if path.suffix in MODEL_FILES):
            with path.open("rb") as file:
                while block := file.read(2**24):
                    digest.update(block)
        return f"files:{digest.hexdigest()}"
    config = find_adapter_config_file(name, revision=revision) or cached_file(
        name, "config.json", revision=revision
    )
    return Path(config).parent.name


def weights_hash(model: Any) -> str:
    digest = xxhash.xxh3_64()
    for parameter in model.parameters():
        if not parameter.is_meta:
            digest.update(parameter.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return f"weights:{digest.hexdigest()}"


def _load_weights(name: str, options: ModelOptions) -> Any:
    if base := _base_of(name, options.revision):
        return _adapted(_load_weights(base.name, replace(options, revision=base.revision)), name, options)
    device = choose_device(options.device)
    arguments: dict[str, Any] = {"dtype": choose_dtype(options.dtype, device), "revision": options.revision}
    read_config(name, revision=options.revision)
    scratch = None
    if options.device_map is None:
        arguments["device_map"] = {"": device}
    else:
        scratch = None if options.offload_folder else tempfile.mkdtemp(prefix="overrefusal-offload-")
        arguments |= {"device_map": options.device_map, "offload_folder": options.offload_folder or scratch}
    try:
        model, report = AutoModelForCausalLM.from_pretrained(name, output_loading_info=True, **arguments)
    except (OSError, ValueError, SafetensorError) as error:
        raise cannot_load(name, error) from error
    if scratch:
        weakref.finalize(model, shutil.rmtree, scratch, ignore_errors=True)
    if missing := sorted(report["missing_keys"]):
        raise ModelError(
            f"{name} lacks {len(missing)} weights of a causal language model, such as {missing[0]}, "
            "which would be left random. Use a complete causal model."
        )
    return model


def _adapted(base: Any, name: str, options: ModelOptions) -> Any:
    # Through PEFT, as transformers' own loading has no prompt tuning, and gives the base our revision.
    from peft import PeftModel

    try:
        with warnings.catch_warnings():
            # PEFT would go on with the unadapted model.
            warnings.filterwarnings("error", message=".*missing adapter keys")
            return PeftModel.from_pretrained(base, name, revision=options.revision)
    except UserWarning as error:
        raise ModelError(f"The adapter {name} lacks weights that its config names. Save it again.") from error
    except (OSError, ValueError, SafetensorError) as error:
        raise cannot_load(name, error) from error


def cannot_load(name: str, error: Exception) -> ModelError:
    cause = str(error).strip().splitlines()[0].rstrip(".")
    return ModelError(
        f"Cannot load the model {name}: {cause}. Check the name and revision, or give a local folder; "
        "a gated model needs `hf auth login`."
    )
