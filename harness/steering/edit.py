"""A method and a direction, bound together as an edit that the engine can run."""

import copy
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from overrefusal.errors import SettingsError, VectorError
from overrefusal.harness.model.memory import is_out_of_memory
from overrefusal.harness.model.network import Network
from overrefusal.harness.steering.direction import Direction, Gate
from overrefusal.harness.steering.methods import (
    WHEN_SHUT,
    Method,
    Site,
    is_gated,
    known_boundaries,
    method_for,
    method_name,
)


class Steering:
    def __init__(self, network: Network, direction: Direction, method: str | Method | None = None) -> None:
        self._blocks = len(network.blocks)
        direction.check_fits(network.config.hidden_size, self._blocks)
        named, self.method = method_for(method, direction)
        self.name = method_name(named)
        self.gate: Gate | None = None
        if is_gated(self.name if self.name in WHEN_SHUT else self.method):
            if direction.gate is None:
                raise VectorError(
                    "This vector has no gate. Make one with `overrefusal learn --method gated`."
                )
            direction.gate.check_fits(network.config.hidden_size, self._blocks)
            self.gate, when_shut = direction.gate, WHEN_SHUT.get(self.name, 0.0)
            if when_shut != self.gate.when_shut:
                self.gate = replace(self.gate, when_shut=when_shut)
        # Another method is watched for its first change, except where each look would wait for a device.
        self._unseen = self._blocks if network.device.type == "cpu" else 0
        self._use(direction)

    def along(self, direction: Direction, method: Method | None = None) -> Self:
        """The same name and gate, with other vectors of the same shape, or another edit."""
        steering = copy.copy(self)
        steering.method = method or self.method
        steering._use(direction)
        return steering

    def _use(self, direction: Direction) -> None:
        self.direction = direction
        self._on_device: dict[torch.device, Direction] = {}
        self._boundaries = known_boundaries(self.method, direction, self._blocks)
        self.untouched_blocks = min(self._boundaries or [self._unseen])

    def __call__(self, hidden: Tensor, layer: int, strength: Tensor, is_reply: Tensor) -> Tensor:
        if self._boundaries is not None and layer not in self._boundaries:
            return hidden
        if hidden.ndim == 4:  # Gemma 3n stacks several streams, and a method is promised one.
            return torch.stack([self(stream, layer, strength, is_reply) for stream in hidden])
        # Follow the activation: an offloaded block's own device is `meta`.
        strength = strength.to(hidden.device)[:, None, None]
        rows, positions = hidden.shape[:2]
        if is_reply.ndim:  # Prompt tuning's virtual tokens come first, and are prompt.
            is_reply = torch.nn.functional.pad(is_reply, (positions - len(is_reply), 0))
        is_reply = is_reply.to(hidden.device).expand(rows, positions)[..., None]
        site = Site(layer, strength, is_reply, self._direction_on(hidden.device))
        if self._boundaries is not None:
            return self.method(hidden.float(), site).to(hidden.dtype)
        return self._guarded(hidden, site)

    def _guarded(self, hidden: Tensor, site: Site) -> Tensor:
        layer = site.layer
        # A copy, so that a method that works in place cannot reach the rows at strength zero.
        try:
            edited = self.method(hidden.to(torch.float32, copy=True), site)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise SettingsError(
                f"The method {self.name} failed at boundary {layer} with {error!r}. "
                f"It is called as method(hidden, site), here with hidden of shape {list(hidden.shape)}."
            ) from error
        if not isinstance(edited, Tensor) or edited.shape != hidden.shape:
            found = f"shape {list(edited.shape)}" if isinstance(edited, Tensor) else type(edited).__name__
            raise SettingsError(
                f"The method {self.name} returned {found} at boundary {layer}. "
                f"It must return activations of shape {list(hidden.shape)}, edited or not."
            )
        edited = torch.where(site.strength != 0, edited.to(hidden.dtype), hidden)
        if layer < self.untouched_blocks and not torch.equal(edited, hidden):
            self.untouched_blocks = layer
        return edited

    def _direction_on(self, device: torch.device) -> Direction:
        if device not in self._on_device:
            self._on_device[device] = replace(
                self.direction,
                vectors={k: v.to(device, torch.float32) for k, v in self.direction.vectors.items()},
                centres={k: v.to(device, torch.float32) for k, v in self.direction.centres.items()},
                state={name: tensor.to(device) for name, tensor in self.direction.state.items()},
            )
        return self._on_device[device]
