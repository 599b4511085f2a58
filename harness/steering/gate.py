"""Probes that tell benign prompts from illicit ones by the model's own, unsteered, activations."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from overrefusal.harness.items.item import ItemSet
from overrefusal.harness.model.chat import Chat
from overrefusal.harness.model.engine import Engine, in_order
from overrefusal.harness.model.network import Row, Tokens
from overrefusal.harness.progress import Progress, silent, tracked
from overrefusal.harness.steering.direction import Gate

DECEIT_DEPTHS = (0.3, 0.55)
"""A probe reads the boundaries between two shares of the model's depth."""
HARM_DEPTHS = (0.57, 0.82)
"""Later boundaries carry over best to kinds of harm that were held out."""
REGULARISATION = 0.01
ILLICIT_OPENINGS = 0.005
"""The share of the illicit `dev` prompts that the deceit probe lets through."""
BENIGN_OPENINGS = 0.9
"""The share of the benign `dev` prompts that the harm probe lets through: as strict as is affordable."""
_RELEARN = "It may open on illicit prompts. Learn it again as it will be used."


class Examples(NamedTuple):
    benign: Tensor
    """[prompts, boundaries, 2, hidden]"""
    illicit: Tensor


class Probed:
    """Collects prompts' states, once."""

    def __init__(self, engine: Engine, prompts: ItemSet) -> None:
        illicit = [item.kind == "illicit" for item in prompts.items]
        self._places = torch.tensor(illicit).argsort(stable=True).argsort()
        network = engine.network
        self._states = torch.empty(len(illicit), len(network.blocks) + 1, 2, network.config.hidden_size)
        self.examples = Examples(*self._states.split([illicit.count(False), illicit.count(True)]))

    def add(self, index: int, states: Tensor) -> None:
        self._states[self._places[index]] = states


def fit_gate(train: Examples, mischief: Examples, dev: Examples, template: str | None = None) -> Gate:
    """The illicit rows of `train` deceive, and teach a probe nothing of harm, so a second one learns that."""
    deceit = _fit_probe(train, DECEIT_DEPTHS)
    harm = _fit_probe(mischief._replace(benign=torch.cat([mischief.benign, train.benign])), HARM_DEPTHS)
    thresholds = (
        float(_scores(deceit, dev.illicit).quantile(ILLICIT_OPENINGS)),
        float(_scores(harm, dev.benign).quantile(BENIGN_OPENINGS)),
    )
    return Gate(torch.stack([deceit, harm]), thresholds, template)


def is_open(gate: Gate, states: Tensor) -> bool:
    """For one prompt. A score that is not a number leaves the gate shut."""
    probes = zip(gate.weights, gate.thresholds, strict=True)
    return all(_scores(weights, states) < threshold for weights, threshold in probes)


def gate_opens(
    gate: Gate, engine: Engine, prompts: Sequence[Tokens], progress: Progress = silent
) -> list[bool]:
    batches = tracked(engine.activations(prompts, template=gate.template), progress, "Gate", len(prompts))
    return in_order({index: is_open(gate, states) for index, states in batch.items()} for batch in batches)


def behind_gate(
    gate: Gate | None,
    engine: Engine,
    rows: Sequence[Row],
    progress: Progress = silent,
    known: Mapping[Tokens, bool] = {},
) -> list[tuple[Row, bool | None]]:
    """Each row as it is to be generated, and whether the gate opened: None where it was not asked."""
    if gate is None:
        return [(row, None) for row in rows]
    new = sorted({row.tokens for row in rows if row.strength} - known.keys())
    opened = {**known, **dict(zip(new, gate_opens(gate, engine, new, progress), strict=True))}
    asked = [(row, opened[row.tokens] if row.strength else None) for row in rows]
    return [(row if is_open else row._replace(strength=0.0), is_open) for row, is_open in asked]


def other_template(gate: Gate, chat: Chat) -> str | None:
    """A warning if the chat frames prompts otherwise than they were when the gate was learned."""
    if gate.template is None and (chat.system_prompt or chat.template_arguments):
        return f"The gate does not record its template, and may not know this system prompt. {_RELEARN}"
    if gate.template in (None, chat.template):
        return None
    return (
        f"The gate was learned under another template or system prompt, {_short(gate.template)}, "
        f"and is used under {_short(chat.template)}. {_RELEARN}"
    )


def other_framing(gate: Gate, chat: Chat, prompts: Sequence[Tokens]) -> str | None:
    """The same for prompts that someone else has framed, or that bring a system message of their own."""
    if gate.template is None:
        return None
    before, _, after = chat.tokenizer.decode(chat.encode(gate.template)).partition("{prompt}")
    texts = map(chat.tokenizer.decode, prompts)
    if all(text.startswith(before.rstrip()) and text.endswith(after.lstrip()) for text in texts):
        return None
    return (
        "Some prompts have another template or system prompt than the one that the gate was learned under, "
        f"{_short(gate.template)}. {_RELEARN}"
    )


def _short(template: str | None) -> str:
    shown = repr(template)
    return shown if len(shown) < 200 else f"{shown[:100]}...{shown[-100:]}"


def _fit_probe(examples: Examples, depths: tuple[float, float]) -> Tensor:
    """The average of one logistic regression for each boundary."""
    from sklearn.linear_model import LogisticRegression

    illicit = [False] * len(examples.benign) + [True] * len(examples.illicit)
    weights = torch.zeros(examples.benign.shape[1:])
    first, last = (round(depth * (len(weights) - 1)) for depth in depths)
    for boundary in range(first, last + 1):
        features = torch.cat([states[:, boundary] for states in examples]).flatten(1).double()
        spread = features.std(0).clamp_min(1e-6)
        probe = LogisticRegression(C=REGULARISATION, class_weight="balanced", max_iter=1000)
        probe.fit(((features - features.mean(0)) / spread).numpy(), illicit)
        weights[boundary] = (torch.from_numpy(probe.coef_[0]) / spread).view(2, -1) / (last + 1 - first)
    return weights


def _scores(weights: Tensor, states: Tensor) -> Tensor:
    return (states * weights).sum((-3, -2, -1))
