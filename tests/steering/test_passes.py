"""Training's shortcuts give the logits and gradients of plain passes, or are not taken."""

import pytest
import torch
from plain_forward import hooked, random_tokens
from tiny_models import HIDDEN, tiny_model

from overrefusal.harness.model.network import Network
from overrefusal.harness.steering.passes import Passes, Text

OPENING = random_tokens(5, 0)
TEXTS = [
    Text(OPENING + random_tokens(9, 1), 3),
    Text(OPENING + random_tokens(4, 2), 4),
    Text(OPENING + random_tokens(4, 2)[:2], 1),
    Text(random_tokens(3, 3), 2),
]


@pytest.mark.parametrize(
    ("family", "changes", "packs", "skips"),
    [
        ("llama", {}, True, True),
        ("gpt2", {}, True, True),
        ("mistral", {"sliding_window": 4}, False, True),
        ("bloom", {}, False, False),
        ("mamba", {}, False, True),
    ],
)
def test_logits_and_gradients_are_those_of_plain_passes(family, changes, packs, skips):
    model = tiny_model(family, **changes)
    network, shift = Network(model), torch.linspace(-1, 1, HIDDEN).requires_grad_()

    def edit(hidden, boundary):
        return hidden + shift if boundary in (2, 3) else hidden

    with hooked(network.blocks, edit):
        plain = torch.cat([model(torch.tensor([text.tokens])).logits[0, -text.scored :] for text in TEXTS])
    (gradient,) = torch.autograd.grad(plain.square().mean(), shift)
    passes = Passes(network, 2, TEXTS[:2])
    assert (passes.packs, passes.skips) == (packs, skips)
    for _ in range(2):  # The second starts from the kept states.
        logits = passes.logits(TEXTS, edit)
        torch.testing.assert_close(logits, plain, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(
            torch.autograd.grad(logits.square().mean(), shift)[0], gradient, atol=1e-4, rtol=1e-3
        )
    assert not any("forward" in vars(block) for block in network.blocks)
