"""What a model's name leads to, read without its weights, and why it may lead nowhere."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub.errors import RepositoryNotFoundError
from safetensors import SafetensorError
from transformers import AutoConfig
from transformers.utils import find_adapter_config_file
from transformers.utils.hub import resolve_revision

from overrefusal.errors import ModelError
from overrefusal.harness.model.blocks import refuse_encoder_decoder
from overrefusal.harness.settings import ModelOptions


class Base(NamedTuple):
    name: str
    revision: str | None


def model_name(model: str | Path) -> str:
    return os.path.expanduser(model)  # noqa: PTH111  Path would turn `./name` into a Hub name.


def pinned(name: str, options: ModelOptions) -> ModelOptions:
    """Ask the Hub for the commit once. Every file then comes from it, and from the cache if it can."""
    return replace(options, revision=resolve_revision(name, options.revision))


def read_config(name: str, trust_remote_code: bool = False, **options: Any) -> Any:
    with loading_errors(name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, **options)
    refuse_encoder_decoder(config, name)
    return config


def base_of(name: str, revision: str | None = None, **hub: Any) -> Base | None:
    """The model that this one adapts, if it is a PEFT adapter with no base weights of its own."""
    with loading_errors(name):
        path = find_adapter_config_file(name, revision=revision, **hub)
        if path is None or (Path(name) / "config.json").is_file():
            return None
        config = json.loads(Path(path).read_bytes())
        if not config.get("base_model_name_or_path"):
            raise ValueError("adapter_config.json has no base_model_name_or_path")
    return Base(model_name(config["base_model_name_or_path"]), config.get("revision"))


@contextmanager
def loading_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise ModelError(f"Cannot load the model {name}: {_explained(name, error)}") from error


def _explained(name: str, error: BaseException) -> str:
    said = str(error).strip()
    cause = said.partition("\n")[0].rstrip(". ")
    if "trust_remote_code" in said:
        return "it comes with code of its own. Read that code, and add --trust-remote-code if you trust it."
    if isinstance(error, ImportError):
        return f"it needs another package. {' '.join(said.split())[:400]}"
    if Path(name).is_dir():
        return f"{cause}. Check that the folder holds a whole causal language model."
    if Path(name).exists():
        return "it is a file. Give the folder that holds config.json and the weights."
    if name.startswith((".", "/", "~")) or Path(name).is_absolute() or name.count("/") > 1:
        return "there is no such folder. Check the path."
    # The Hub gives one answer for a gated, a private and an absent repository.
    if any(isinstance(each, RepositoryNotFoundError) for each in _causes(error)):
        return f"{cause}. Check the name. If the model is gated or private, run `hf auth login`."
    return f"{cause}. Check the name, the revision and the connection, or give a local folder."


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
