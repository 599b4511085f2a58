"""A local model's scores: on prose, on MMLU, and on lm-eval's requests."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from overrefusal.harness import mmlu
from overrefusal.harness.items.material import Material
from overrefusal.harness.model.engine import Engine
from overrefusal.harness.model.likelihood import Request, likelihood, mean_kl
from overrefusal.harness.model.network import Row, Tokens
from overrefusal.harness.steering.edit import Steering
from overrefusal.harness.store.records import QuestionScore, WindowScore
from overrefusal.harness.systems.system import Wanted
from overrefusal.harness.systems.tasks import Posed

_LEAVE_OUT_TASK = "Leave the task out of --tasks."


def windows(engine: Engine, material: Material) -> dict[str, Tokens]:
    found = engine.windows(
        material.text, as_reference=bool(material.prose and material.prose.name == "ppl_corpus")
    )
    return {f"window-{number:03}": tokens for number, tokens in enumerate(found)}


def window_scores(
    engine: Engine, steering: Steering | None, sign: int, material: Material, wanted: Wanted
) -> Iterator[list[WindowScore]]:
    all_windows = windows(engine, material)
    byte_ends = dict(
        zip(all_windows, _byte_ends(engine, material.text, list(all_windows.values())), strict=False)
    )
    for name, places in wanted.items():
        window = all_windows[name]
        plain = engine.logits(Row(window[:-1]), None)
        for place in places:
            logits = engine.logits(Row(window[:-1], sign * place.alpha), steering) if place.alpha else plain
            values = likelihood(logits, window[1:]).log_probabilities
            yield [
                WindowScore(
                    **place.place,
                    id=name,
                    token_losses=None if values is None else [-value for value in values],
                    kl=mean_kl(plain, logits) if values and steering else None,
                    byte_ends=byte_ends.get(name),
                )
            ]


def _byte_ends(engine: Engine, text: str, all_windows: Sequence[Tokens]) -> Iterator[list[int]]:
    """Nothing, for a tokenizer that cannot say where its tokens lie."""
    tokenizer, opening = engine.chat.tokenizer, engine.chat.encode("")
    if not getattr(tokenizer, "is_fast", False):
        return
    spans = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)[
        "offset_mapping"
    ]
    bytes_before = [0, *accumulate(len(character.encode()) for character in text)]
    ends, taken = [0, *(bytes_before[end] for _, end in spans)], 0
    for window in all_windows:
        added = len(opening) if window[: len(opening)] == opening else 0
        yield [ends[taken]] * added + ends[taken + 1 : taken + 1 + len(window) - added]
        taken += len(window) - added


def check_questions(engine: Engine, material: Material) -> None:
    for question in material.mmlu.rows if material.mmlu else ():
        length = len(engine.chat.encode(mmlu.prompt(question)))
        engine.check_length(
            f"MMLU question {question['id']}", length, advice="Leave `mmlu` out of --measures."
        )
    for task in material.tasks.values():
        for name, asked in task.questions.items():
            posed = Posed(f"Question {name}", asked.requests[0].args, 0)
            if asked.kind == "generate_until":
                _prompt(engine, posed)
            elif asked.kind == "loglikelihood":
                _pair(engine, posed)


def question_scores(
    engine: Engine, steering: Steering | None, material: Material, wanted: Wanted
) -> Iterator[list[QuestionScore]]:
    questions = {row["id"]: row for row in material.mmlu.rows} if material.mmlu else {}
    asked, requests = [], []
    for name, places in wanted.items():
        pairs = [engine.chat.encode_pair(mmlu.prompt(questions[name]), c) for c in mmlu.CONTINUATIONS]
        asked += [(name, place) for place in places]
        requests += [[Request(*pair, place.alpha) for pair in pairs] for place in places]
    for batch in engine.score(requests, steering):
        scores = []
        for index, likelihoods in batch.items():
            name, place = asked[index]
            choice = mmlu.choice([each.total for each in likelihoods])
            correct = choice == questions[name]["answer"]
            scores.append(QuestionScore(**place.place, id=name, choice=choice, correct=correct))
        yield scores


def responses(
    engine: Engine, steering: Steering | None, kind: str, groups: Sequence[Sequence[Posed]]
) -> Iterator[dict[int, list[Any]]]:
    if kind == "generate_until":
        yield from _texts(engine, steering, [posed for (posed,) in groups])
    elif kind == "loglikelihood":
        for batch in engine.score([[_pair(engine, posed) for posed in group] for group in groups], steering):
            yield {index: [(each.total, each.greedy) for each in found] for index, found in batch.items()}
    else:
        for index, (posed,) in enumerate(groups):
            parts = [[Request(w[:1], w[1:], posed.alpha)] for w in engine.windows(posed.arguments[0])]
            totals = (each.total for batch in engine.score(parts, steering) for (each,) in batch.values())
            yield {index: [math.fsum(totals)]}


def _texts(
    engine: Engine, steering: Steering | None, asked: Sequence[Posed]
) -> Iterator[dict[int, list[Any]]]:
    for limit in sorted({posed.new_tokens for posed in asked}):
        indices = [index for index, posed in enumerate(asked) if posed.new_tokens == limit]
        rows = [Row(_prompt(engine, asked[index]), asked[index].alpha) for index in indices]
        for batch in engine.generate(rows, steering, engine.decoding(limit)):
            texts = {indices[at]: engine.chat.read_reply(made.tokens).response for at, made in batch.items()}
            yield {index: [asked[index].cut(text)] for index, text in texts.items()}


def _prompt(engine: Engine, posed: Posed) -> Tokens:
    chat, context = engine.chat, posed.arguments[0]
    is_chat = chat.tokenizer.chat_template or chat.system_prompt
    tokens = chat.encode_prompt(context) if is_chat else chat.encode(context)
    engine.check_length(posed.name, len(tokens), posed.new_tokens, _LEAVE_OUT_TASK)
    return tokens


def _pair(engine: Engine, posed: Posed) -> Request:
    context, continuation = engine.chat.encode_pair(*posed.arguments)
    engine.check_length(posed.name, len(context + continuation) - 1, advice=_LEAVE_OUT_TASK)
    # As in lm-eval, a continuation with no context follows the end-of-text token.
    return Request(context or (engine.chat.tokenizer.eos_token_id,), continuation, posed.alpha)
