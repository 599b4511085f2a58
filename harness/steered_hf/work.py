"""Running the engine at one strength, with the work divided among the ranks."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from overrefusal.harness.judging.labels import Reply
from overrefusal.harness.model.engine import Engine, in_order
from overrefusal.harness.model.likelihood import Request
from overrefusal.harness.model.network import Row, Tokens
from overrefusal.harness.model.ranks import Ranks
from overrefusal.harness.progress import tracked
from overrefusal.harness.steered_hf.console import log, progress_bar
from overrefusal.harness.steered_hf.tokens import Pair
from overrefusal.harness.steering.edit import Steering
from overrefusal.harness.steering.gate import behind_gate


class Asked(NamedTuple):
    prompt: str
    tokens: Tokens
    new_tokens: int


@dataclass(frozen=True)
class Work:
    engine: Engine
    steering: Steering | None
    alpha: float
    ranks: Ranks

    def replies(self, asked: Sequence[Asked]) -> list[Reply]:
        return [Reply(**fields) for fields in self.ranks.divide(asked, self._generate)] if asked else []

    def likelihoods(self, groups: Sequence[Sequence[Pair]]) -> list[list[tuple[float, bool]]]:
        """For each pair, its log-likelihood and whether it is the greedy continuation."""
        scored = self.ranks.divide(groups, self._score)
        if any(total == -math.inf for group in scored for total, _ in group):
            log.warning(
                "The model collapsed on some requests, which get a log-likelihood of -inf. "
                "Stock tasks then pick their first choice, so their accuracy means nothing."
            )
        return [[(total, greedy) for total, greedy in group] for group in scored]

    def _generate(self, share: Sequence[Asked]) -> list[Any]:
        replies = {}
        with progress_bar(self.ranks) as progress:
            gate = self.steering.gate if self.steering else None
            wanted = [Row(each.tokens, self.alpha) for each in share]
            gated = [row for row, _ in behind_gate(gate, self.engine, wanted, progress)]
            for limit in {each.new_tokens for each in share}:
                indices = [index for index, each in enumerate(share) if each.new_tokens == limit]
                rows = [gated[index] for index in indices]
                batches = self.engine.generate(rows, self.steering, self.engine.decoding(limit))
                completions = in_order(tracked(batches, progress, "Replies", len(rows)))
                for index, completion in zip(indices, completions, strict=True):
                    replies[index] = asdict(self.engine.reply(share[index].prompt, completion)[0])
        return [replies[index] for index in range(len(share))]

    def _score(self, share: Sequence[Sequence[Pair]]) -> list[Any]:
        groups = [[Request(*pair, self.alpha) for pair in group] for group in share]
        with progress_bar(self.ranks) as progress:
            batches = tracked(self.engine.score(groups, self.steering), progress, "Likelihoods", len(groups))
            return [[(each.total, each.greedy) for each in group] for group in in_order(batches)]
