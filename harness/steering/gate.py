"""Asking a gate about prompts, and warning where it cannot be trusted."""

from collections.abc import Mapping, Sequence

from overrefusal.harness.model.chat import Chat
from overrefusal.harness.model.engine import Engine, in_order
from overrefusal.harness.model.network import Row, Tokens
from overrefusal.harness.progress import Progress, silent, tracked
from overrefusal.harness.steering.direction import Gate

_RELEARN = "It may open on illicit prompts. Learn it again as it will be used."


def gate_opens(
    gate: Gate, engine: Engine, prompts: Sequence[Tokens], progress: Progress = silent
) -> list[bool]:
    batches = tracked(engine.activations(prompts, template=gate.template), progress, "Gate", len(prompts))
    return in_order({index: gate.is_open(states) for index, states in batch.items()} for batch in batches)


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
    return [
        (row._replace(strength=gate.strength(row.strength, bool(is_open))), is_open) for row, is_open in asked
    ]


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
