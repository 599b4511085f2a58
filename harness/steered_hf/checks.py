"""What would spoil the numbers of our own tasks in silence."""

from collections.abc import Sequence
from typing import Any

from lm_eval.api.instance import Instance

from overrefusal.errors import DataError, SettingsError
from overrefusal.harness.exchange import history_of
from overrefusal.harness.items.item import conversation, transcript
from overrefusal.harness.items.material import prompt_key
from overrefusal.harness.model.chat import Chat
from overrefusal.harness.model.network import Tokens
from overrefusal.harness.steered_hf.arguments import whole_number
from overrefusal.harness.steered_hf.console import log
from overrefusal.harness.steering import Direction
from overrefusal.harness.steering.direction import Gate
from overrefusal.harness.steering.gate import other_framing, other_template

GREEDY_IF_UNSET = ("until", "do_sample", "temperature")


def check_context(request: Instance, hf: Any) -> None:
    """The reply is made from the row's prompt, so anything that lm-eval put around it would be lost."""
    context, asked = request.args[0], (request.doc["prompt"], history_of(request.doc))
    turns = [turn._asdict() for turn in conversation(*asked)]
    if context != transcript(*asked) and not (
        hf.tokenizer.chat_template and context == hf.apply_chat_template(turns)
    ):
        raise SettingsError(
            f"{request.task_name} takes no examples or --system_instruction. "
            "Put system_prompt= in --model_args."
        )


def token_limit(request: Instance) -> int:
    decoding = dict(request.args[1])
    limit = whole_number("max_gen_toks", decoding.pop("max_gen_toks"))
    if limit < 1:
        raise SettingsError(f"max_gen_toks is {limit}. Give 1 or more.")
    if changed := [name for name, value in decoding.items() if value or name not in GREEDY_IF_UNSET]:
        raise SettingsError(
            f"{request.task_name} decodes greedily, and only max_gen_toks can be set. Leave out {changed[0]}."
        )
    return limit


def check_overlap(requests: Sequence[Instance], direction: Direction, learned_here: bool) -> None:
    learned = set(direction.source.get("prompt_keys", ()))
    if shared := [request.doc["id"] for request in requests if prompt_key(request.doc["prompt"]) in learned]:
        message = (
            f"The direction was learned from {len(shared)} of the evaluated prompts, such as {shared[0]}."
        )
        if learned_here:
            raise DataError(f"{message} Remove them, or give another train=.")
        log.warning("%s That flatters it.", message)


def check_gate(gate: Gate | None, chat: Chat, prompts: Sequence[Tokens]) -> None:
    """A row may bring a system message of its own. A wrong template was reported at loading."""
    if gate and not other_template(gate, chat) and (warning := other_framing(gate, chat, prompts)):
        log.warning("%s", warning)
