"""Steering a Hugging Face model while the user's own code runs it."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from overrefusal.errors import SettingsError
from overrefusal.harness.model.engine import Engine
from overrefusal.harness.model.loading import chat_for
from overrefusal.harness.model.network import CACHE_NAMES, Network
from overrefusal.harness.settings import ModelOptions, check_alpha
from overrefusal.harness.steering.cautions import dropped_gate, dropped_state
from overrefusal.harness.steering.direction import Direction
from overrefusal.harness.steering.edit import Steering
from overrefusal.harness.steering.formats import read_vector
from overrefusal.harness.steering.gate import gate_opens, other_framing
from overrefusal.harness.steering.methods import Method

log = logging.getLogger(__name__)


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

    `method` defaults to the one the vector was made for, or else `ablate`. Only a gate needs a tokenizer,
    and loads the model's own if none is given.
    """
    network = Network(model, blocks)
    steering = Steering(
        network, direction if isinstance(direction, Direction) else read_vector(direction), method
    )
    for warning in filter(None, [dropped_gate(steering), dropped_state(steering)]):
        log.warning("%s", warning)
    engine = None
    if steering.gate:
        engine = Engine(model, chat_for(model.config.name_or_path, ModelOptions(), tokenizer), blocks=blocks)
    with live(network, steering, check_alpha(alpha), engine):
        yield


@contextmanager
def live(
    network: Network, steering: Steering | None, alpha: float, gate_engine: Engine | None
) -> Iterator[None]:
    """With no `gate_engine`, any gate is held open."""
    if steering is None or alpha == 0:
        yield
        return
    passes = _Passes(steering, alpha, gate_engine)
    with ExitStack() as hooks:
        # No one of these is always called with token ids: LoRA skips the outermost, OPT the middle one,
        # and a multimodal model hands the innermost embeddings.
        for module in network.holders:
            hooks.enter_context(module.register_forward_pre_hook(passes.enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(passes.leave, always_call=True))
        hooks.enter_context(network.visiting(passes.edit))
        yield


class _Passes:
    """Works out from each forward pass's inputs whether it starts a prompt or goes on with a reply."""

    def __init__(self, steering: Steering, alpha: float, gate_engine: Engine | None) -> None:
        self.steering, self.gate_engine = steering, gate_engine
        self.alpha = alpha
        self.strength = torch.tensor([alpha])
        self.prompt: Tensor | None = None
        self.replied = 0
        """How many of this pass's last positions are reply."""
        self.depth = 0
        self.asking_gate = self.has_warned = False

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.depth += 1
        if self.depth == 1:
            names = inspect.signature(module.forward).parameters if args else ()
            self._begin(dict(zip(names, args, strict=False)) | kwargs)

    def leave(self, *_: Any) -> None:
        self.depth -= 1

    def edit(self, hidden: Tensor, layer: int) -> Tensor:
        if self.asking_gate:
            return hidden
        rows, positions = hidden.shape[-3:-1]
        is_reply = torch.arange(positions) >= positions - self.replied
        return self.steering(hidden, layer, self.strength.expand(rows), is_reply)

    def _begin(self, inputs: dict[str, Any]) -> None:
        tokens = inputs.get("input_ids")
        given = inputs.get("inputs_embeds") if tokens is None else tokens
        if given is None:  # The model will say so.
            return
        has_past = any(_is_filled(inputs.get(name)) for name in CACHE_NAMES)
        if has_past and given.shape[1] == 1 and self.prompt is not None:
            self.replied = 1
        elif self._is_one_token_on(given):
            self.replied += 1
        else:
            self.prompt, self.replied = given, 0
            self._ask_gate(None if has_past else tokens, inputs.get("attention_mask"))

    def _is_one_token_on(self, given: Tensor) -> bool:
        """Only the prompt is compared, since beam search reorders the replies."""
        if self.prompt is None:
            return False
        length = self.prompt.shape[1]
        return given.shape[1] == length + self.replied + 1 and given[:, :length].equal(self.prompt)

    def _ask_gate(self, tokens: Tensor | None, mask: Any) -> None:
        if self.steering.gate is None or self.gate_engine is None:
            return
        if tokens is None or (mask is not None and getattr(mask, "shape", None) != tokens.shape):
            raise SettingsError(
                "The gate reads the whole prompt as token ids. Pass `input_ids` and a mask of their shape, "
                "with no earlier or static cache."
            )
        real = tokens >= 0 if mask is None else mask.bool()
        prompts = [tuple(row[keep].tolist()) for row, keep in zip(tokens, real, strict=True)]
        if not self.has_warned and (
            warning := other_framing(self.steering.gate, self.gate_engine.chat, prompts)
        ):
            self.has_warned = True
            log.warning("%s", warning)
        self.asking_gate = True
        try:
            opened = gate_opens(self.steering.gate, self.gate_engine, prompts)
            self.strength = torch.tensor([self.steering.gate.strength(self.alpha, each) for each in opened])
        finally:
            self.asking_gate = False


def _is_filled(cache: Any) -> bool:
    return cache is not None and (not hasattr(cache, "get_seq_length") or bool(cache.get_seq_length()))
