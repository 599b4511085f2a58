"""Finding a model's decoder blocks, and reaching the residual stream between them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from overrefusal.errors import ModelError

COUNT_NAMES = ("num_hidden_layers", "num_layers")

Visit = Callable[[Tensor, int], Tensor]
"""Takes the residual stream at a boundary, and that boundary's number; returns the stream to go on with."""


def without_adapter(model: Any) -> Any:
    return (
        model.get_base_model()
        if hasattr(model, "peft_config") and hasattr(model, "get_base_model")
        else model
    )


def refuse_encoder_decoder(config: Any, name: str) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise ModelError(f"{name} is an encoder-decoder model. Use a causal (decoder-only) language model.")


def find_blocks(model: Any, path: str | None = None) -> str:
    """The path of the list of decoder blocks, or the given one once it is checked."""
    base = without_adapter(model)
    refuse_encoder_decoder(base.config, type(base).__name__)
    lists = {name: module for name, module in base.named_modules() if isinstance(module, nn.ModuleList)}
    found = _likeliest(base, lists) if path is None else path
    if found is None or found not in lists:
        raise ModelError(
            f"Cannot find the decoder blocks of {type(base).__name__}. Name the list whose members each "
            f"return the residual stream with --blocks, as one of: {', '.join(list(lists)[:8])}."
        )
    return found


def _likeliest(base: Any, lists: dict[str, nn.ModuleList]) -> str | None:
    counts = [getattr(base.config.get_text_config(), name, None) for name in COUNT_NAMES]
    sizes = {
        name: sum(parameter.numel() for parameter in blocks.parameters())
        for name, blocks in lists.items()
        if len(blocks) in counts
    }
    if not sizes:
        return None
    # Only a preference: `get_decoder` gives the output layer of a model that calls that its decoder.
    in_decoder = set(base.get_decoder().modules())
    # A vision tower may be as deep and larger, but it is nested further in.
    best = max(sizes, key=lambda name: (lists[name] in in_decoder, -name.count("."), sizes[name]))
    # XLM keeps attention and feed-forward layers in lists side by side, and neither holds whole blocks.
    beside = [name for name in sizes if name != best and name.rpartition(".")[0] == best.rpartition(".")[0]]
    return None if any(3 * sizes[name] > sizes[best] for name in beside) else best


@contextmanager
def visiting(blocks: Sequence[nn.Module], visit: Visit) -> Iterator[None]:
    """Call `visit` at every boundary: 0 enters the first block, and len(blocks) leaves the last."""

    def before_first(_: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if args:
            return (visit(args[0], 0), *args[1:]), kwargs
        return args, {**kwargs, "hidden_states": visit(kwargs["hidden_states"], 0)}

    def after(boundary: int, _: nn.Module, __: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            return visit(output, boundary)
        return (visit(output[0], boundary), *output[1:])

    with ExitStack() as hooks:
        hooks.enter_context(blocks[0].register_forward_pre_hook(before_first, with_kwargs=True))
        for index, block in enumerate(blocks):
            hooks.enter_context(block.register_forward_hook(partial(after, index + 1)))
        yield
