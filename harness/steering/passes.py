"""Forward passes that a gradient can flow through, made cheap where the model allows it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from overrefusal.harness.model.blocks import Visit
from overrefusal.harness.model.memory import is_out_of_memory
from overrefusal.harness.model.network import Network, Tokens

log = logging.getLogger(__name__)


class Text(NamedTuple):
    tokens: Tokens
    scored: int
    """How many of the last positions' logits are wanted."""


def untouched(hidden: Tensor, _: int) -> Tensor:
    return hidden


class Passes:
    """For an edit that begins at the boundary `lowest`. Each shortcut is first compared with plain passes."""

    def __init__(self, network: Network, lowest: int, trial: Sequence[Text]) -> None:
        self.network, self.lowest = network, lowest
        self._below: dict[tuple[Text, ...], Tensor] = {}
        self.packs = self.skips = False
        with torch.no_grad():
            plain = self.logits(trial, untouched)
            self.packs = True
            self.packs = _agrees(lambda: self.logits(trial, untouched), plain, network.dtype)
            self.skips = True
            self.logits(trial, untouched)
            self.skips = _agrees(lambda: self.logits(trial, untouched), plain, network.dtype)

    def logits(self, texts: Sequence[Text], visit: Visit) -> Tensor:
        """[scored positions of all the texts, vocabulary], in float32."""
        rows = [tuple(texts)] if self.packs else [(text,) for text in texts]
        return torch.cat([self._forward(row, visit) for row in rows]).float()

    def _forward(self, texts: tuple[Text, ...], visit: Visit) -> Tensor:
        """The blocks below the edit run once for a row, however often it is trained on."""
        tokens, wanted, inputs = _in_one_row(self.network, texts)
        known = self._below.get(texts) if self.skips else None

        def from_lowest(hidden: Tensor, boundary: int) -> Tensor:
            if boundary < self.lowest:
                return hidden
            if boundary == self.lowest:
                hidden = hidden.detach() if known is None else known.to(hidden.device)
                if self.skips:
                    self._below[texts] = hidden.detach().to("cpu", copy=True)
            return visit(hidden, boundary)

        skipped = [] if known is None else self.network.blocks[: self.lowest]
        with _skipping(skipped), self.network.visiting(from_lowest):
            return self.network.forward(tokens, None, [], False, wanted=wanted, **inputs)[0]


def _in_one_row(
    network: Network, texts: Sequence[Text]
) -> tuple[Tensor, list[tuple[int, int]], dict[str, Any]]:
    """A tree of tokens: texts share what they begin with, and each position sees only its own ancestors."""
    places: dict[tuple[int, int], int] = {}
    tokens: list[int] = []
    paths = []
    for text in texts:
        path = [-1]
        for token in text.tokens:
            path.append(places.setdefault((path[-1], token), len(tokens)))
            if path[-1] == len(tokens):
                tokens.append(token)
        paths.append(path[1:])
    wanted = [(0, place) for text, path in zip(texts, paths, strict=True) for place in path[-text.scored :]]
    if len(texts) == 1:
        return network.tensor([tokens]), wanted, {}
    positions = torch.zeros(len(tokens), dtype=torch.long)
    together = torch.zeros(len(tokens), len(tokens), dtype=torch.bool)
    for path_places in map(torch.tensor, paths):
        positions[path_places] = torch.arange(len(path_places))
        together[path_places[:, None], path_places] = True
    mask = torch.where(together.tril(), 0, torch.finfo(network.dtype).min).to(network.device, network.dtype)
    inputs = {"position_ids": positions[None].to(network.device), "attention_mask": mask[None, None]}
    return network.tensor([tokens]), wanted, inputs


@contextmanager
def _skipping(blocks: Sequence[nn.Module]) -> Iterator[None]:
    def identity(*args: Any, **kwargs: Any) -> Any:
        return args[0] if args else kwargs["hidden_states"]

    # Offloading keeps a `forward` of its own on each block.
    own = {block: vars(block).get("forward") for block in blocks}
    try:
        for block in blocks:
            vars(block)["forward"] = identity
        yield
    finally:
        for block, forward in own.items():
            vars(block).update(forward=forward) if forward else vars(block).pop("forward")


def _agrees(shortcut: Callable[[], Tensor], plain: Tensor, dtype: torch.dtype) -> bool:
    try:
        found, plain = map(partial(torch.nan_to_num, neginf=0), (shortcut(), plain))
        error = (found - plain).norm() / (plain - plain.mean()).norm()
    except Exception as failure:  # An architecture that cannot take a shortcut may say so in any way.
        if is_out_of_memory(failure):
            raise
        log.debug("Training without a shortcut: %r", failure)
        return False
    return bool(error < (1e-3 if dtype.itemsize >= 4 else 0.05))
