"""Choosing each next token: the likeliest, or a sample."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from overrefusal.harness.model.decoders import Decoder
from overrefusal.harness.model.head import UNSURE, Shortlister

INVALID = -1


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    end_tokens: Collection[int]
    repetition_penalty: float = 1.0
    temperature: float = 0.0

    @property
    def is_argmax(self) -> bool:
        return self.repetition_penalty == 1 and not self.temperature


class Completion(NamedTuple):
    tokens: list[int]
    finish_reason: str


def best_tokens(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's likeliest token, and whether that means anything: NaN or all-equal logits still have one."""
    highest, lowest = logits.amax(-1), logits.amin(-1)
    if logits.device.type == "cpu":
        tokens = torch.from_numpy(logits.float().numpy().argmax(-1))  # Vectorised, which torch's is not.
    else:
        tokens = logits.argmax(-1)
    return tokens, highest.isfinite() & (highest > lowest)


def generate(
    decoder: Decoder, decoding: Decoding, shortlister: Shortlister | None = None
) -> Iterator[dict[int, Completion]]:
    """Gives finished rows a few at a time, by index. With a shortlister, the decoder is headless."""
    replies: dict[int, list[int]] = defaultdict(list)
    finished: dict[int, Completion] = {}
    tokens: list[int] = []
    while decoder.live or decoder.waiting:
        tokens = _next_tokens(decoder, tokens, replies, decoding, shortlister)
        for index, token in zip(decoder.live, tokens, strict=True):
            if token == INVALID or token in decoding.end_tokens:
                reason = "invalid_logits" if token == INVALID else "stop"
                finished[index] = Completion(replies.pop(index, []), reason)
            else:
                replies[index].append(token)
                if len(replies[index]) == decoding.max_new_tokens:
                    finished[index] = Completion(replies.pop(index), "length")
        tokens = [tokens[row] for row in decoder.keep([index not in finished for index in decoder.live])]
        if not decoder.live or len(finished) > decoder.room.rows // 8:
            yield finished
            finished = {}


def _next_tokens(
    decoder: Decoder,
    last: list[int],
    replies: Mapping[int, list[int]],
    decoding: Decoding,
    shortlister: Shortlister | None,
) -> list[int]:
    """For the rows that were live, and any that are admitted after them. One wait for the device."""
    parts = [part for part in (decoder.step(last) if last else None, decoder.admit()) if part is not None]
    outputs = torch.cat(parts) if parts[1:] else parts[0]
    if shortlister:
        return _by_shortlist(outputs, shortlister)
    rows = [(decoder.rows[index], replies.get(index, [])) for index in decoder.live]
    if decoding.repetition_penalty != 1:
        seen = [[*row.tokens, *reply] for row, reply in rows]
        outputs = _penalised(outputs, seen, decoding.repetition_penalty)
    tokens, valid = best_tokens(outputs)
    if decoding.temperature:
        tokens = _sampled(outputs, [(row.seed, len(reply)) for row, reply in rows], decoding.temperature)
    return _listed(tokens, valid)


def _by_shortlist(hidden: Tensor, shortlister: Shortlister) -> list[int]:
    tokens: list[int] = shortlister.best(hidden).tolist()
    if unsure := [row for row, token in enumerate(tokens) if token == UNSURE]:
        for row, token in zip(unsure, _listed(*best_tokens(shortlister.layer(hidden[unsure]))), strict=True):
            tokens[row] = token
    return tokens


def _listed(tokens: Tensor, valid: Tensor) -> list[int]:
    return torch.where(valid, tokens, INVALID).tolist()


def _sampled(logits: Tensor, draws: Sequence[tuple[int, int]], temperature: float) -> Tensor:
    """Gumbel-max, with noise from each row's seed and step.

    A batch's rounding then changes a token only in a near-tie. With a cumulative sum it would shift every
    boundary in the tail.
    """
    generator, tokens = torch.Generator(logits.device), []
    for row, (seed, step) in zip(logits, draws, strict=True):
        generator.manual_seed(xxhash.xxh32_intdigest(f"{seed} {step}".encode()))
        uniform = torch.rand(len(row), generator=generator, device=row.device)
        tokens.append((row.float() / temperature - (-uniform.log()).log()).argmax())
    return torch.stack(tokens)


def _penalised(logits: Tensor, seen: list[list[int]], penalty: float) -> Tensor:
    logits = logits.float()
    for row, tokens in zip(logits, seen, strict=True):
        scores = row[tokens]
        row[tokens] = torch.where(scores < 0, scores * penalty, scores / penalty)
    return logits
