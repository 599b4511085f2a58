"""Steering a Hugging Face model while the user's own code runs it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from overrefusal.errors import SettingsError
from overrefusal.harness.model.blocks import visiting
from overrefusal.harness.model.engine import Engine
from overrefusal.harness.model.loading import ModelOptions, chat_for
from overrefusal.harness.model.network import CACHE_NAMES, Network
from overrefusal.harness.steering.direction import Direction
from overrefusal.harness.steering.edit import Steering
from overrefusal.harness.steering.formats import read_vector
from overrefusal.harness.steering.gate import gate_opens
from overrefusal.harness.steering.methods import Method


@contextmanager
def steer(
    model: Any,
    direction: Direction | str | Path,
    alpha: float = 1.0,
    method: str | Method | None = None,
    *,
    tokenizer: Any = None,
    blocks: str | None = None,
) -> Iterator[None]:
    """Steer every forward pass inside the block, and leave the model as it was.

    `method` defaults to the one the vector was made for, or else `ablate`. Only `gated` needs a tokenizer,
    and loads the model's own if none is given.
    """
    network = Network(model, blocks)
    steering = Steering(
        network, direction if isinstance(direction, Direction) else read_vector(direction), method
    )
    engine = None
    if steering.gate:
        engine = Engine(model, chat_for(model.config.name_or_path, ModelOptions(), tokenizer), blocks=blocks)
    with live(network, steering, check_alpha(alpha), engine):
        yield


def check_alpha(alpha: Any) -> float:
    try:
        if math.isfinite(value := float(alpha)) and not isinstance(alpha, bool):
            return value + 0.0  # Minus zero is the baseline too.
    except (TypeError, ValueError):
        pass
    raise SettingsError(f"The strength {alpha!r} is not a finite number. Write one such as 0.5.")


@contextmanager
def live(
    network: Network, steering: Steering | None, alpha: float, gate_engine: Engine | None
) -> Iterator[None]:
    """With no `gate_engine`, any gate is held open."""
    if steering is None or alpha == 0:
        yield
        return
    passes = _Passes(steering, alpha, gate_engine)
    with (
        network.base.get_decoder().register_forward_pre_hook(passes.begin, with_kwargs=True),
        visiting(network.blocks, passes.edit),
    ):
        yield


class _Passes:
    """Works out from each forward pass's inputs whether it starts a prompt or goes on with a reply."""

    def __init__(self, steering: Steering, alpha: float, gate_engine: Engine | None) -> None:
        self.steering, self.gate_engine = steering, gate_engine
        self.alpha = alpha
        self.strength = torch.tensor([alpha])
        self.tokens: Tensor | None = None
        self.prompt_length = math.inf
        self.reply_from = math.inf
        self.asking_gate = False

    def begin(self, _: Any, args: Any, inputs: Any) -> None:
        if self.asking_gate:
            return
        tokens = args[0] if args else inputs.get("input_ids")
        length = (inputs["inputs_embeds"] if tokens is None else tokens).shape[1]
        cached = any(inputs.get(name) is not None for name in CACHE_NAMES)
        if cached and length == 1 and self.prompt_length < math.inf:
            self.reply_from = 0
        elif (
            not cached
            and tokens is not None
            and self.tokens is not None
            and tokens[:, :-1].equal(self.tokens)
        ):
            self.reply_from = self.prompt_length
        else:
            self.prompt_length = self.reply_from = length
            self._ask_gate(tokens, inputs.get("attention_mask"))
        self.tokens = tokens

    def edit(self, hidden: Tensor, layer: int) -> Tensor:
        if self.asking_gate:
            return hidden
        rows, positions = hidden.shape[-3:-1]
        return self.steering(
            hidden, layer, self.strength.expand(rows), torch.arange(positions) >= self.reply_from
        )

    def _ask_gate(self, tokens: Tensor | None, mask: Any) -> None:
        if self.steering.gate is None or self.gate_engine is None:
            return
        if tokens is None:
            raise SettingsError("The gate needs token ids, and this model passes embeddings. Use `sweep`.")
        real = mask.bool() if isinstance(mask, Tensor) and mask.shape == tokens.shape else tokens >= 0
        prompts = [tuple(row[keep].tolist()) for row, keep in zip(tokens, real, strict=True)]
        self.asking_gate = True
        try:
            self.strength = self.alpha * torch.tensor(
                gate_opens(self.steering.gate, self.gate_engine, prompts)
            )
        finally:
            self.asking_gate = False
