"""What a reader must know about a direction, given the model, template and method that it is used with."""

from collections.abc import Sequence

import torch

from overrefusal.harness.items.loading import load_prompts
from overrefusal.harness.model.engine import Engine, in_order
from overrefusal.harness.model.network import Tokens
from overrefusal.harness.steering.edit import Steering
from overrefusal.harness.steering.gate import other_framing, other_template
from overrefusal.harness.steering.methods import ablate, add, affine, cap
from overrefusal.harness.steering.separation import signed_d

SIGN_PROMPTS = 128
WRONG_WAY = -0.25
"""In pooled standard deviations. With that many prompts of each kind, it is two standard errors."""
TWO_WAY_COST = (
    "This method also steers behind a shut gate, but likelihoods are measured only with it open. "
    "A negative alpha measures the other way."
)


def cautions(engine: Engine, steering: Steering, prompts: Sequence[Tokens] = ()) -> list[str]:
    gate, chat = steering.gate, engine.chat
    template = other_template(gate, chat) or other_framing(gate, chat, prompts) if gate else None
    unused = dropped_gate(steering), dropped_state(steering)
    two_way = TWO_WAY_COST if gate and gate.when_shut else None
    return list(filter(None, [template, *unused, two_way, _wrong_sign(engine, steering)]))


def dropped_state(steering: Steering) -> str | None:
    if not steering.direction.state or steering.method not in (ablate, add, affine, cap):
        return None
    return (
        f"The vector holds a fitted state, but the method {steering.name} uses only its plain vectors. "
        "Use the method that it was learned for."
    )


def dropped_gate(steering: Steering) -> str | None:
    if steering.gate or not steering.direction.gate:
        return None
    return (
        f"The vector has a gate, but the method {steering.name} does not use it, so illicit prompts are "
        "steered too. Use --method gated, or give your own function the attribute `gated = True`."
    )


def _wrong_sign(engine: Engine, steering: Steering) -> str | None:
    """A vector towards refusal should put illicit prompts above benign ones."""
    direction = steering.direction
    if not direction.source.get("sign_is_stated") or steering.method is ablate:
        return None
    states = []
    for kind in ("illicit", "benign"):
        items = load_prompts("dev", kind).items[:SIGN_PROMPTS]
        prompts = [engine.chat.encode_prompt(item.prompt, item.history) for item in items]
        last = ({i: s[list(direction.layers), 0] for i, s in b.items()} for b in engine.activations(prompts))
        states.append(torch.stack(in_order(last)))
    illicit, benign = states
    scores = signed_d(illicit, benign, torch.stack([direction.vectors[b] for b in direction.layers]))
    # Every prompt ends in the same token, so boundary 0 tells nothing.
    wrong = [str(b) for b, d in zip(direction.layers, scores, strict=True) if b and d < WRONG_WAY]
    if not wrong:
        return None
    return (
        f"The vector's sign looks wrong at boundary {', '.join(wrong)}: on dev, benign prompts lie further "
        f"along it than illicit ones, so a positive alpha may add refusal. Check --towards. "
        "If PCA made it, as llama.cpp does by default, each layer's sign is arbitrary."
    )
