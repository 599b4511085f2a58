"""lm-eval's `hf` model, loaded with the sweep's choices of device and dtype, and its messages."""

from pathlib import Path
from typing import Any, Self

import torch
from lm_eval.models.huggingface import HFLM

from overrefusal.errors import SettingsError
from overrefusal.harness.model import loading
from overrefusal.harness.model.blocks import refuse_encoder_decoder
from overrefusal.harness.model.chat import THINK_END
from overrefusal.harness.model.ranks import Ranks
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


class LoadedHF(HFLM):  # type: ignore[misc]
    think_end_token: str | int | None

    def __init__(self, pretrained: Any, arguments: dict[str, Any]) -> None:
        if pretrained is None:
            pretrained = loading.DEFAULT_MODEL
            log.warning("No pretrained= was given, so the model is %s.", pretrained)
        device = _device(arguments.get("device"))
        # Tensor parallelism makes all the ranks one model.
        self.ranks = Ranks() if arguments.get("tp_plan") else Ranks.join(device)
        self._follows_map = "device_map" in arguments and not arguments.get("parallelize")
        hf = dict(arguments)
        if isinstance(pretrained, str | Path | int):
            pretrained = str(pretrained)
            hf |= {"device": str(device), "dtype": loading.choose_dtype(hf.get("dtype"), device)}
            if self._follows_map:  # Or `hf` would move the whole model to one GPU after placing it.
                hf["parallelize"] = True
        if hf.get("enable_thinking"):
            hf.setdefault("think_end_token", THINK_END)
        try:
            super().__init__(pretrained, **hf)
        except (OSError, ValueError) as error:
            raise loading.cannot_load(str(pretrained)[:200], error) from error
        # Every rank is handed all the requests and divides them itself, because lm-eval's own division
        # fails on a CPU, and wherever a task has fewer rows than there are ranks.
        self._rank, self._world_size = 0, 1
        self._split_reasoning_on_ids()
        self.model_revision = (
            loading.revision_of(pretrained, self.revision)
            if isinstance(pretrained, str) and not any(map(arguments.get, HIDE_THE_COMMIT))
            else loading.weights_hash(self.model)
        )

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

    def _get_config(self, pretrained: str, **arguments: Any) -> None:
        super()._get_config(pretrained, **arguments)
        refuse_encoder_decoder(self._config, pretrained)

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
    if not torch.cuda.is_available():
        log.info("There is no GPU, so the model runs on the CPU.")
    return loading.choose_device(None)
