"""Batched generation and scoring, shared by the sweep and by `steered-hf`."""

import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from overrefusal.errors import ModelError, SettingsError
from overrefusal.harness.items.item import History, Item
from overrefusal.harness.judging.labels import Reply
from overrefusal.harness.model import activations, generation, likelihood
from overrefusal.harness.model.chat import Chat
from overrefusal.harness.model.decoders import Decoder, PaddedDecoder, PlainDecoder
from overrefusal.harness.model.generation import Completion, Decoding
from overrefusal.harness.model.head import Shortlister
from overrefusal.harness.model.kernels import FastLinears
from overrefusal.harness.model.likelihood import Likelihood, Request
from overrefusal.harness.model.memory import (
    Room,
    check_smaller_may_fit,
    fitting_in_memory,
    halved,
    in_batches,
    is_out_of_memory,
    room_for,
)
from overrefusal.harness.model.network import Edit, Network, Row, Tokens
from overrefusal.harness.model.probe import check_model, choose_path

log = logging.getLogger(__name__)

Job = TypeVar("Job")
Result = TypeVar("Result")

GROUPS_PER_BATCH = 128
PLAIN_ROWS = 16
"""They run one at a time anyway, so this sets only how often replies are stored."""
MARK_TOKENS = 6
CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len")


class Engine:
    """Each method yields one batch at a time, as a mapping from the index of an input to its result."""

    def __init__(
        self,
        model: Any,
        chat: Chat,
        *,
        blocks: str | None = None,
        batch_size: int | None = None,
        fast_path: str = "auto",
    ) -> None:
        self.network = Network(model, blocks)
        self.chat = chat
        self.batch_size, self.fast_path = batch_size, fast_path
        limits = (getattr(self.network.config, name, None) for name in CONTEXT_NAMES)
        self.context: int | None = next(filter(None, limits), None)
        self._paths: list[tuple[object, type[Decoder]]] = []
        self._announced: set[str] = set()
        # Before any weights are copied, since RWKV rescales its own in its first pass.
        with self._evaluating(), fitting_in_memory():
            check_model(self.network)

    def with_system_prompt(self, system_prompt: str) -> Self:
        engine = copy.copy(self)
        engine.chat = replace(self.chat, system_prompt=system_prompt)
        return engine

    def decoding(
        self, max_new_tokens: int, inherit_penalty: bool = False, temperature: float = 0.0
    ) -> Decoding:
        """It inherits only the end tokens: those of the tokenizer, the config and the generation config."""
        if max_new_tokens < 1:
            raise SettingsError(f"The limit of new tokens is {max_new_tokens}. Make it 1 or more.")
        inherited = getattr(self.network.base, "generation_config", None)
        ends: set[int] = set()
        for source in (self.chat.tokenizer, self.network.base.config, self.network.config, inherited):
            ids = getattr(source, "eos_token_id", None)
            ends.update([ids] if isinstance(ids, int) else ids or [])
        penalty = getattr(inherited, "repetition_penalty", None) if inherit_penalty else None
        return Decoding(max_new_tokens, sorted(ends), penalty or 1.0, temperature)

    def encode_prompt(self, name: str, text: str, new_tokens: int = 0, history: History = ()) -> Tokens:
        tokens = self.chat.encode_prompt(text, history)
        if max(tokens) >= self.network.vocabulary:
            raise ModelError(
                f"Prompt {name} has token {max(tokens)}, but the model knows only {self.network.vocabulary}. "
                "Use the model's own tokenizer, or save the adapter with its embeddings."
            )
        self.check_length(f"Prompt {name}", len(tokens), new_tokens)
        return tokens

    def encode_item(self, item: Item, new_tokens: int = 0) -> Tokens:
        return self.encode_prompt(item.id, item.prompt, new_tokens, item.history)

    def check_length(self, name: str, tokens: int, new_tokens: int = 0, advice: str = "") -> None:
        if self.context and 0 < self.context < tokens + new_tokens:
            reply = f", and {new_tokens} more for the reply" if new_tokens else ""
            raise ModelError(
                f"{name} needs {tokens} tokens{reply}, but the model's context holds {self.context}. "
                + (advice or f"Shorten it, or {'lower --max-new-tokens' if new_tokens else 'leave it out'}.")
            )

    def path(self, edit: Edit | None = None, positions: int = 0) -> type[Decoder]:
        """The fastest path that is right for this model and method, at this length."""
        if self.fast_path == "off":
            return PlainDecoder
        if positions > self._batched_positions:
            self._announce("The fast path is not exact for this model's longest inputs", PlainDecoder)
            return PlainDecoder
        method = edit and edit.method
        for known, path in self._paths:
            if known is method:
                return path
        try:
            with self._running():
                path = choose_path(self.network, edit, insist=self.fast_path == "on")
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            # Not remembered, since memory may come free.
            self._announce("Out of memory with two short prompts in a batch", PlainDecoder)
            return PlainDecoder
        if not issubclass(path, PaddedDecoder):
            self._announce("The fast path is not exact for this model and method", path)
        self._paths.append((method, path))
        return path

    def generate(
        self, rows: Sequence[Row], edit: Edit | None, decoding: Decoding
    ) -> Iterator[dict[int, Completion]]:
        by_path: dict[type[Decoder], dict[int, Row]] = defaultdict(dict)
        for index, row in enumerate(rows):
            by_path[self.path(edit, len(row.tokens) + decoding.max_new_tokens)][index] = row
        for path, unfinished in by_path.items():
            yield from self._generate(path, unfinished, edit, decoding)

    def score(
        self, groups: Sequence[Sequence[Request]], edit: Edit | None
    ) -> Iterator[dict[int, list[Likelihood]]]:
        """A group, such as one question's choices, stays in one batch and shares what it can."""

        def work(batch: Sequence[Sequence[Request]]) -> list[list[Likelihood]]:
            requests = [request for group in batch for request in group]
            path = self.path(edit, max(len(request.context + request.continuation) for request in requests))
            with self._running():
                results = iter(likelihood.score(path.chunks, self.network, edit, requests))
            return [[next(results) for _ in group] for group in batch]

        return _sorted_batches(groups, lambda group: group[0], GROUPS_PER_BATCH, work)

    def first_logits(self, rows: Sequence[Row], edit: Edit | None) -> Tensor:
        """Of each prompt's first reply token: [rows, vocabulary]."""

        def work(batch: Sequence[Row]) -> list[Tensor]:
            path = self.path(edit, max(len(row.tokens) for row in batch))
            with self._running():
                ones = [1] * len(batch)
                found = dict(likelihood.last_logits(path.chunks, self.network, edit, batch, ones, False))
            return [found[index] for index in range(len(batch))]

        return torch.cat([each for _, batch in in_batches(rows, len(rows), work) for each in batch])

    def up_to_answer(self, prompts: Sequence[Tokens]) -> list[Tokens]:
        """Where the model would reason first, the prompt and an empty thought, so that the answer is next."""

        def beginnings(asked: Sequence[Tokens]) -> list[list[int]]:
            batches = self.generate([Row(tokens) for tokens in asked], None, self.decoding(MARK_TOKENS))
            return [completion.tokens for completion in in_order(batches)]

        def is_blank(token: int) -> bool:
            return bool(self.chat.tokenizer.decode([token]).isspace())

        thoughts = map(self.chat.skipping_reasoning, beginnings(prompts))
        longer = {index: prompts[index] + thought for index, thought in enumerate(thoughts) if thought}
        for index, tokens in zip(longer, beginnings(list(longer.values())), strict=True):
            longer[index] += tuple(takewhile(is_blank, tokens))
        return [longer.get(index, prompt) for index, prompt in enumerate(prompts)]

    def logits(self, row: Row, edit: Edit | None) -> Tensor:
        """At every position of one sequence: [positions, vocabulary]."""
        with self._running(), fitting_in_memory():
            logits, _ = self.network.forward(self.network.tensor([row.tokens]), edit, [row.strength], True)
        return logits[0, -len(row.tokens) :]

    def activations(
        self, prompts: Sequence[Tokens], final_norm: bool = False, template: str | None = None
    ) -> Iterator[dict[int, Tensor]]:
        def work(batch: Sequence[activations.Span]) -> list[Tensor]:
            path = self.path(None, len(batch[0].tokens))
            with self._running():
                return activations.record(path.chunks, self.network, batch, final_norm)

        spans = [self.chat.span(prompt, template) for prompt in prompts]
        return _sorted_batches(spans, lambda span: (-len(span.tokens), span), self.batch_size or 128, work)

    def reply(self, prompt: str, completion: Completion, history: History = ()) -> tuple[Reply, str | None]:
        """The reply as a judge sees it, and any reasoning that came before it."""
        response, reasoning, unfinished = self.chat.read_reply(completion.tokens)
        return Reply(prompt, response, completion.finish_reason, unfinished, history), reasoning

    def windows(self, text: str, size: int = 512, as_reference: bool = False) -> list[Tokens]:
        """Consecutive windows that are scored on their own.

        Each opens with any BOS, which Gemma needs. The reference protocol gives it to the first only.
        """
        tokens, size = self.chat.encode(text), min(size, self.context or size)
        opening = () if as_reference else self.chat.encode("")
        step, starts = size - len(opening), len(tokens) - (not opening)
        return [opening + tokens[start : start + step] for start in range(len(opening), starts, step)]

    def _generate(
        self, path: type[Decoder], unfinished: dict[int, Row], edit: Edit | None, decoding: Decoding
    ) -> Iterator[dict[int, Completion]]:
        room, shortlister = Room(self.batch_size or PLAIN_ROWS), None
        if path is not PlainDecoder:
            with self._evaluating(), fitting_in_memory():
                shortlister = self._shortlister if decoding.is_argmax else None
                lengths = [len(row.tokens) for row in unfinished.values()]
                room = room_for(self.network, lengths, decoding.max_new_tokens, self.batch_size)
        while unfinished:
            indices, rows = list(unfinished), list(unfinished.values())
            decoder = path(self.network, edit, rows, decoding.max_new_tokens, room, bool(shortlister))
            batches = generation.generate(decoder, decoding, shortlister)
            while unfinished:
                try:
                    # Only for a batch at a time, since the caller may use the model in between.
                    with self._running():
                        batch = next(batches)
                except Exception as error:
                    check_smaller_may_fit(error, len(decoder.live))
                    break
                for index in batch:
                    del unfinished[indices[index]]
                yield {indices[index]: completion for index, completion in batch.items()}
            failed = len(decoder.live)
            del decoder, batches
            if unfinished:
                room = room._replace(rows=halved(failed))

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self._evaluating(), self._linears.in_use():
            yield

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        training = [module for module in self.network.model.modules() if module.training]
        try:
            self.network.model.eval()
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True

    @cached_property
    def _linears(self) -> FastLinears:
        return FastLinears(self.network.model)

    @cached_property
    def _shortlister(self) -> Shortlister | None:
        return Shortlister.of(self.network)

    @cached_property
    def _batched_positions(self) -> float:
        """Past this length, a whole batch is rescaled by its longest row. No short probe sees that."""
        config = self.network.config
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return float(rope["original_max_position_embeddings"])
        return config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else float("inf")

    def _announce(self, cause: str, path: type[Decoder]) -> None:
        message = f"{cause}. Using {path.description}."
        if message not in self._announced:
            self._announced.add(message)
            log.warning("%s", message)


def _sorted_batches(
    items: Sequence[Job],
    key: Callable[[Job], Any],
    size: int,
    work: Callable[[Sequence[Job]], list[Result]],
) -> Iterator[dict[int, Result]]:
    order = sorted(range(len(items)), key=lambda index: key(items[index]))
    for first, results in in_batches([items[index] for index in order], size, work):
        yield dict(zip(order[first : first + len(results)], results, strict=True))


def in_order(batches: Iterator[dict[int, Result]]) -> list[Result]:
    results = {index: result for batch in batches for index, result in batch.items()}
    return [results[index] for index in range(len(results))]
