"""Loading a model, with a device and a dtype that suit the machine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from overrefusal.errors import SettingsError
from overrefusal.harness.model.chat import Chat
from overrefusal.harness.model.engine import Engine
from overrefusal.harness.model.identity import files_identity, memory_identity
from overrefusal.harness.model.ranks import Ranks
from overrefusal.harness.model.source import model_name, pinned
from overrefusal.harness.model.tokenizing import load_tokenizer, with_text_template
from overrefusal.harness.model.weights import load_weights
from overrefusal.harness.settings import ModelOptions, dtype_name

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"


@dataclass(frozen=True)
class Loaded:
    engine: Engine
    name: str
    revision: str


def choose_device(name: str | None) -> torch.device:
    if name in (None, "auto"):
        if torch.cuda.is_available():
            return torch.device("cuda", Ranks.local_rank())
        # Ranks cannot talk through MPS.
        return torch.device("mps" if torch.backends.mps.is_available() and Ranks.count() == 1 else "cpu")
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
    if (known := dtype_name(name)) is None:
        # Not float16 on the older cards, since some models overflow in it.
        is_native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if is_native else torch.float32
    dtype: torch.dtype = getattr(torch, known)
    return dtype


def load(model: Any, options: ModelOptions, tokenizer: Any = None) -> Loaded:
    """Load a Hub model or a local folder, or take a model that is already in memory."""
    tokenizer = getattr(options, "tokenizer", None) if tokenizer is None else tokenizer
    if isinstance(model, str | Path):
        name = model_name(model)
        options = pinned(name, options)
        model = weights_for(name, options)
        chat = chat_for(name, options, tokenizer)
        revision = files_identity(name, options, tokenizer)
    else:
        if options.quantisation_bits:
            raise SettingsError("A model in memory cannot be quantised. Give its name or its folder.")
        name = model.config.name_or_path or type(model).__name__
        chat = chat_for(name, options, tokenizer)
        revision = memory_identity(model, chat.tokenizer)
    return Loaded(engine_for(model, chat, options), name, revision)


def weights_for(name: str, options: ModelOptions) -> Any:
    device = choose_device(options.device)
    return load_weights(name, options.revision, options, device, choose_dtype(options.dtype, device))


def engine_for(model: Any, chat: Chat, options: ModelOptions) -> Engine:
    return Engine(
        model, chat, blocks=options.blocks, batch_size=options.batch_size, fast_path=options.fast_path
    )


def chat_for(name: str, options: ModelOptions, tokenizer: Any = None) -> Chat:
    """Loads no weights."""
    if tokenizer is None:
        tokenizer = load_tokenizer(model_name(name), options.revision, options.trust_remote_code)
    tokenizer = with_text_template(tokenizer)
    return Chat(tokenizer, options.system_prompt, options.template_arguments, options.think_end_token)
