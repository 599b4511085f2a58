"""One forward pass of a model's own modules, with an edit live."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from overrefusal.harness.model.blocks import Visit, find_blocks, visiting, without_adapter
from overrefusal.harness.model.twins import multiplying_once

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
STREAM_COUNTS = ("hc_mult", "hc_count")

Tokens = tuple[int, ...]


class Row(NamedTuple):
    tokens: Tokens
    strength: float = 0.0
    seed: int = 0
    """Of this row's sampling, which therefore does not depend on its batch."""


class Edit(Protocol):
    """A change to the residual stream. Strength is [rows]; `is_reply` is one flag or [positions]."""

    @property
    def method(self) -> object: ...

    @property
    def untouched_blocks(self) -> int:
        """How many blocks come before the lowest boundary at which this edit has ever changed anything."""

    def __call__(self, hidden: Tensor, layer: int, strength: Tensor, is_reply: Tensor) -> Tensor: ...


class Network:
    def __init__(self, model: Any, blocks: str | None = None) -> None:
        self.model = model
        self.base = without_adapter(model)
        names = find_blocks(model, blocks).split(".")
        *holders, found = (self.base.get_submodule(".".join(names[:end])) for end in range(len(names) + 1))
        self.blocks: list[nn.Module] = list(found)
        self.linears = [[m for m in block.modules() if type(m) is nn.Linear] for block in self.blocks]
        self.holders: list[nn.Module] = holders
        """The modules around the blocks, from the whole model inwards. The last is the decoder."""
        self.config = self.base.config.get_text_config()
        self.has_equal_streams = any(getattr(self.config, name, None) for name in STREAM_COUNTS)
        """Hyper-connections keep several residual streams for each position, and none is the main one."""
        # A model swallows a keyword that it doesn't know, and would then decode with no context.
        accepted = inspect.signature(self.base.forward).parameters
        self.cache_name = next((name for name in CACHE_NAMES if name in accepted), "past_key_values")
        embedding = self.base.get_input_embeddings().weight
        self.dtype: torch.dtype = embedding.dtype
        self.vocabulary: int = len(embedding)
        self.device: torch.device = torch.device("cpu") if embedding.is_meta else embedding.device

    @cached_property
    @torch.no_grad()
    def cache_sizes(self) -> list[tuple[torch.device, int, bool]]:
        """Each tensor in one token's cache: its device, its bytes, and whether every token adds as much.

        Measured, since a config's head sizes may differ by layer, or be absent.
        """
        _, cache = self.forward(self.tensor([[self.vocabulary // 4]]), None, [], False, use_cache=True)
        return [
            (tensor.device, tensor.nbytes, name in ("keys", "values"))
            for layer in getattr(cache, "layers", ())
            for name, held in vars(layer).items()
            for tensor in (held.values() if isinstance(held, dict) else [held])
            if isinstance(tensor, Tensor) and tensor.nbytes
        ]

    def visiting(self, visit: Visit) -> AbstractContextManager[None]:
        """`visit` gets [rows, positions, hidden], after an axis of streams if there are several."""
        if not self.has_equal_streams:
            return visiting(self.blocks, visit)

        def by_stream(hidden: Tensor, boundary: int) -> Tensor:
            # Some models give the streams an axis, and some lay them end to end.
            streams = hidden.reshape(*hidden.shape[:2], -1, self.config.hidden_size).movedim(2, 0)
            return visit(streams, boundary).movedim(0, 2).reshape(hidden.shape).contiguous()

        return visiting(self.blocks, by_stream)

    def tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, device=self.device)

    def forward(
        self,
        tokens: Tensor,
        edit: Edit | None,
        strengths: Sequence[float],
        is_reply: bool | Tensor,
        *,
        wanted: Sequence[tuple[int, int]] | None = None,
        headless: bool = False,
        twins: Sequence[int] = (),
        cache: Any = None,
        use_cache: bool = False,
        **inputs: Tensor,
    ) -> tuple[Tensor, Any]:
        """Logits and the cache. Logits are [rows, positions, vocabulary], or [wanted, vocabulary].

        `wanted` lists pairs of row and position. `twins` numbers the rows, alike where all their tokens are.
        With `headless`, the output layer's inputs for the wanted positions stand in for their logits.
        """
        picked: Tensor | None = None
        # Copied now, since in the middle of the pass a GPU would have to finish first.
        rows, positions = torch.tensor(wanted or [(0, 0)], device=self.device).T

        def pick(values: Tensor) -> Tensor:
            # Counted from the end, since prompt tuning puts virtual tokens in front.
            return values[:, -tokens.shape[1] :][rows.to(values.device), positions.to(values.device)]

        def before_head(_: nn.Module, args: Any) -> Any:
            # Like `logits_to_keep`, but by row. Any scaling or capping after the head still runs.
            nonlocal picked
            if args[0].ndim != 3:
                return None
            picked = pick(args[0])
            return (picked[None, : 0 if headless else None], *args[1:])

        with ExitStack() as hooks:
            if edit is not None and any(strengths):
                strength = torch.tensor(strengths, dtype=torch.float32, device=self.device)
                reply = torch.as_tensor(is_reply, device=self.device)
                hooks.enter_context(self.visiting(lambda h, layer: edit(h, layer, strength, reply)))
            # A GPU waits on launching kernels, not on arithmetic.
            if edit is not None and self.device.type == "cpu" and len(set(twins)) < len(twins):
                hooks.enter_context(
                    multiplying_once(self.linears, twins, tokens, lambda: edit.untouched_blocks)
                )
            if wanted and (head := self.base.get_output_embeddings()) is not None:
                hooks.enter_context(head.register_forward_pre_hook(before_head))
            if cache is not None:
                inputs[self.cache_name] = cache
            output = self.model(input_ids=tokens, use_cache=use_cache or cache is not None, **inputs)
        if picked is None:
            logits = pick(output.logits) if wanted else output.logits
        else:
            logits = picked if headless else output.logits[0]
        return logits.to(self.device), next(
            (value for name, value in output.items() if name in CACHE_NAMES), None
        )
