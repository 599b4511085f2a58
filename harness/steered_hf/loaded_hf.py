"""lm-eval's `hf` model, loaded with the sweep's choices of device and dtype, and its messages."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch
from lm_eval.models.huggingface import HFLM

from overrefusal.errors import ModelError, SettingsError
from overrefusal.harness.model import loading, weights
from overrefusal.harness.model.chat import THINK_END
from overrefusal.harness.model.identity import files_identity, memory_identity
from overrefusal.harness.model.ranks import Ranks
from overrefusal.harness.model.source import base_of, loading_errors, model_name, read_config
from overrefusal.harness.model.tokenizing import HUB_ARGUMENTS, load_tokenizer, with_text_template
from overrefusal.harness.settings import ModelOptions
from overrefusal.harness.steered_hf.console import log

HIDE_THE_COMMIT = (
    "peft",
    "delta",
    "gguf_file",
    "subfolder",
    "variant",
    "cache_dir",
    "local_files_only",
    "token",
)
"""With any of these, the name and revision alone don't lead to the weights that were loaded."""
PATHS = ("peft", "delta", "tokenizer", "offload_folder", "cache_dir")


class LoadedHF(HFLM):  # type: ignore[misc]
    think_end_token: str | int | None

    def __init__(self, pretrained: Any, arguments: dict[str, Any], options: ModelOptions) -> None:
        if pretrained is None:
            pretrained = loading.DEFAULT_MODEL
            log.warning("No pretrained= was given, so the model is %s.", pretrained)
        device = _device(arguments.get("device"))
        # Tensor parallelism makes all the ranks one model.
        self.ranks = Ranks() if arguments.get("tp_plan") else Ranks.join(device)
        self._follows_map = "device_map" in arguments and not arguments.get("parallelize")
        hf = {"backend": "causal", **arguments}
        hf |= {name: model_name(hf[name]) for name in PATHS if isinstance(hf.get(name), str | Path)}
        self._options = options
        self._hub = {name: hf[name] for name in HUB_ARGUMENTS if name in hf}
        self._adapter = (hf["peft"], options.revision) if hf.get("peft") else None
        name = model_name(str(pretrained)) if isinstance(pretrained, str | Path | int) else None
        if name:
            pretrained = name
            if not self._adapter and (base := base_of(name, options.revision, **self._hub)):
                self._adapter = name, options.revision
                pretrained, hf["revision"] = base.name, base.revision or "main"
            hf |= {"device": str(device), "dtype": loading.choose_dtype(hf.get("dtype"), device)}
            if self._follows_map:  # Or `hf` would move the whole model to one GPU after placing it.
                hf["parallelize"] = True
        if hf.get("enable_thinking"):
            hf.setdefault("think_end_token", THINK_END)
        with loading_errors(name or type(pretrained).__name__):
            super().__init__(pretrained, **hf)
        if name and self._adapter:  # Only now, as `hf` ties the embeddings again, which an adapter may wrap.
            self._model: Any = weights.adapted(self._model, *self._adapter)
        # Every rank is handed all the requests and divides them itself, because lm-eval's own division
        # fails on a CPU, and wherever a task has fewer rows than there are ranks.
        self._rank, self._world_size = 0, 1
        self._split_reasoning_on_ids()
        is_named = name and not any(map(arguments.get, HIDE_THE_COMMIT))
        self._files_identity = files_identity(str(name), options) if is_named else None
        self.model_revision = self._identify()

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None
    ) -> Self:
        """The command always adds a device and a batch size, which would clash with those in --model_args."""
        added = {name: value for name, value in (additional_config or {}).items() if value is not None}
        return cls(**added | arg_dict)

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        if not self.tokenizer.chat_template:
            raise SettingsError("This model has no chat template. Leave out --apply_chat_template.")
        return str(super().apply_chat_template(chat_history, add_generation_prompt))

    def _identify(self) -> str:
        """As it is now: its owner may change a model in memory between two evaluations."""
        return self._files_identity or memory_identity(self.model, self.tokenizer)

    def _get_config(self, pretrained: str, **arguments: Any) -> None:
        self._config = read_config(pretrained, **arguments | self._hub)

    def _create_tokenizer(
        self, pretrained: Any, tokenizer: Any, *, revision: str, use_fast_tokenizer: bool, **arguments: Any
    ) -> None:
        if tokenizer is not None and not isinstance(tokenizer, str):
            self.tokenizer = with_text_template(tokenizer)
            return
        given = {name: value for name, value in arguments.items() if value is not None} | self._hub
        if tokenizer:
            given.pop("gguf_file", None)
        elif self._adapter:
            # One that added tokens brings its own tokenizer.
            with suppress(ModelError):
                self.tokenizer = load_tokenizer(*self._adapter, otherwise_base=False, **given)
                return
        name = tokenizer or (pretrained if isinstance(pretrained, str) else pretrained.name_or_path)
        self.tokenizer = load_tokenizer(name, revision, **given)

    def _create_model(self, pretrained: str, *, peft: str | None, **arguments: Any) -> None:
        """`hf` knows only text models, and sizes an adapter's embeddings by the tokenizer."""
        if self._adapter and arguments["delta"]:
            raise SettingsError("An adapter and delta= are both given. Give only one of them.")
        details = {name: arguments.pop(name) for name in list(arguments) if name.startswith("bnb_")}
        arguments["quantization_config"] = None  # The folder's own is read anyway.
        if bits := self._options.quantisation_bits:
            arguments["quantization_config"] = weights.quantisation(
                self.config, pretrained, bits, arguments["dtype"], **details
            )
        self.AUTO_MODEL_CLASS = SimpleNamespace(from_pretrained=partial(weights.from_pretrained, self.config))
        super()._create_model(pretrained, **arguments)

    def _get_accelerate_args(self, **arguments: Any) -> dict[str, Any]:
        if self._follows_map:  # `hf` would drop the map, or allow it no memory but the GPUs'.
            return {name: arguments[name] for name in ("device_map", "offload_folder")}
        return dict(super()._get_accelerate_args(**arguments))

    def _split_reasoning_on_ids(self) -> None:
        """`hf` looks for a string in the decoded reply, from which special tokens are already gone."""
        if isinstance(self.think_end_token, str):
            ids = self.tok_encode(self.think_end_token, add_special_tokens=False)
            if len(ids) == 1 and not self.tok_decode(ids):
                self.think_end_token = ids[0]


def _device(name: str | None) -> torch.device:
    # lm-eval's command passes cuda:0 whether or not anyone asked for it.
    if name not in ("cuda", "cuda:0"):
        return loading.choose_device(name)
    if (device := loading.choose_device(None)).type == "cpu":
        log.info("There is no GPU, so the model runs on the CPU.")
    return device
