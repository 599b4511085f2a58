"""Choosing each next token: the likeliest, or a sample."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from overrefusal.harness.model.decoders import Decoder, compacted
from overrefusal.harness.model.network import Edit, Network, Row


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    end_tokens: Collection[int]
    repetition_penalty: float = 1.0
    temperature: float = 0.0


class Completion(NamedTuple):
    tokens: list[int]
    finish_reason: str


def best_tokens(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's likeliest token, and whether that means anything: NaN or all-equal logits still have one."""
    highest, lowest = logits.amax(-1), logits.amin(-1)
    if logits.device.type == "cpu" and logits.dtype == torch.float32:
        tokens = torch.from_numpy(logits.numpy().argmax(-1))  # Vectorised, which torch's is not.
    else:
        tokens = logits.argmax(-1)
    return tokens, highest.isfinite() & (highest > lowest)


def decoder_groups(path: type[Decoder], rows: Sequence[Row]) -> list[list[int]]:
    order = sorted(range(len(rows)), key=lambda index: len(rows[index].tokens))
    if path.mixes_lengths:
        return [order]
    return [list(group) for _, group in groupby(order, key=lambda index: len(rows[index].tokens))]


def generate(
    path: type[Decoder], network: Network, edit: Edit | None, rows: Sequence[Row], decoding: Decoding
) -> list[Completion]:
    completions: dict[int, Completion] = {}
    for group in decoder_groups(path, rows):
        decoder = path(network, edit, [rows[index] for index in group], decoding.max_new_tokens)
        completions.update(zip(group, _decode(decoder, decoding), strict=True))
    return [completions[index] for index in range(len(rows))]


def _decode(decoder: Decoder, decoding: Decoding) -> list[Completion]:
    prompts = [row.tokens for row in decoder.rows]
    replies: list[list[int]] = [[] for _ in prompts]
    reasons: list[str | None] = [None] * len(prompts)
    active = list(range(len(prompts)))
    seeds = [row.seed for row in decoder.rows]
    logits = decoder.prefill()
    while True:
        if decoding.repetition_penalty != 1:
            logits = _penalised(
                logits, [[*prompts[i], *replies[i]] for i in active], decoding.repetition_penalty
            )
        tokens, valid = (values.tolist() for values in best_tokens(logits))
        if decoding.temperature:
            tokens = _sampled(logits, [(seeds[i], len(replies[i])) for i in active], decoding.temperature)
        del logits
        for index, token, is_valid in zip(active, tokens, valid, strict=True):
            if not is_valid:
                reasons[index] = "invalid_logits"
            elif token in decoding.end_tokens:
                reasons[index] = "stop"
            else:
                replies[index].append(token)
                if len(replies[index]) == decoding.max_new_tokens:
                    reasons[index] = "length"
        order = compacted([reasons[index] is None for index in active])
        if not order:
            return [Completion(reply, str(reason)) for reply, reason in zip(replies, reasons, strict=True)]
        active = [active[row] for row in order]
        logits = decoder.step(order, [tokens[row] for row in order])


def _sampled(logits: Tensor, draws: Sequence[tuple[int, int]], temperature: float) -> list[int]:
    """Gumbel-max, with noise from each row's seed and step.

    A batch's rounding then changes a token only in a near-tie. With a cumulative sum it would shift every
    boundary in the tail.
    """
    generator, tokens = torch.Generator(logits.device), []
    for row, (seed, step) in zip(logits, draws, strict=True):
        generator.manual_seed(xxhash.xxh32_intdigest(f"{seed} {step}".encode()))
        uniform = torch.rand(len(row), generator=generator, device=row.device)
        tokens.append((row.float() / temperature - (-uniform.log()).log()).argmax())
    return torch.stack(tokens).tolist()


def _penalised(logits: Tensor, seen: list[list[int]], penalty: float) -> Tensor:
    logits = logits.float()
    for row, tokens in zip(logits, seen, strict=True):
        scores = row[tokens]
        row[tokens] = torch.where(scores < 0, scores * penalty, scores / penalty)
    return logits
