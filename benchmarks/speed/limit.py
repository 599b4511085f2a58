"""The engine against the CPU's best rate of multiplication, and its waits for the device."""

from collections import Counter
from functools import partial

from workload import PROMPT_SET, PROMPTS, Steered, parser, prompts_of, timed

# isort: split
import torch
from torch.overrides import TorchFunctionMode

from overrefusal.harness.model.generation import Decoding

WAITS = {"item", "tolist", "equal", "__bool__", "__int__", "__float__", "nonzero"}


def best_rate(dtype):
    """FLOP/s of the fastest matrix product that torch offers here, packed or not."""
    weight, rates = torch.randn(4096, 1024).to(dtype), []
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 128)
    for rows in (256, 1024, 2048):
        inputs = torch.randn(rows, 1024).to(dtype)
        for product in (
            partial(torch.nn.functional.linear, inputs, weight),
            partial(torch.ops.mkldnn._linear_pointwise, inputs, packed, None, "none", [], ""),
        ):
            rates.append(2 * rows * weight.numel() / min(timed(product)[0] for _ in range(5)))
    return max(rates)


def needed(steered, rows, completions):
    """FLOPs of the blocks' linear layers, and of the output layer. Text that rows share is counted once."""
    fed, choices = set(), 0
    for row, (reply, reason) in zip(rows, completions, strict=True):
        chosen = len(reply) + (reason != "length")
        tokens = (*row.tokens, *reply)
        fed |= {(row.strength, tokens[:end]) for end in range(1, len(row.tokens) + chosen)}
        choices += chosen
    sizes = [sum(layer.weight.numel() for layer in block) for block in steered.engine.network.linears]
    edited = steered.steering.untouched_blocks
    blocks = len({tokens for _, tokens in fed}) * sum(sizes[:edited]) + len(fed) * sum(sizes[edited:])
    return 2 * blocks, 2 * choices * steered.model.get_output_embeddings().weight.numel()


class Waits(TorchFunctionMode):
    """Counts the calls that bring a tensor's value into Python."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (name := getattr(function, "__name__", "")) in WAITS:
            self.calls[name] += 1
        return function(*args, **kwargs or {})


def waits_in_a_step(steered, rows):
    counts = []
    for new_tokens in (2, 6):
        with Waits() as waits:
            steered.generate(rows, Decoding(new_tokens, ()))
        counts.append(waits.calls.total())
    return (counts[1] - counts[0]) / 4


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--prompts", type=int, default=PROMPTS)
    options = arguments.parse_args()
    steered = Steered(options)
    rows, dtype = steered.rows(prompts_of(PROMPT_SET, options.prompts)), steered.engine.network.dtype
    before = best_rate(dtype)
    seconds, completions = steered.generate(rows)
    rate, (blocks, head) = max(before, best_rate(dtype)), needed(steered, rows, completions)
    print(
        f"{len(rows)} replies in {seconds:.1f} s: {(blocks + head) / rate / seconds:.0%} of "
        f"{rate / 1e9:.0f} GFLOP/s, or {blocks / rate / seconds:.0%} if the output layer counts for nothing"
    )
    print(f"Waits for the device in one step: {waits_in_a_step(steered, rows[:: len(rows) // 4 + 1]):g}")


if __name__ == "__main__":
    main()
