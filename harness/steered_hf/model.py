"""The model that lm-eval talks to."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import xxhash
from lm_eval.api.instance import Instance

from overrefusal.errors import SettingsError
from overrefusal.harness.exchange import CorpusLikelihood, ReplyText, is_own
from overrefusal.harness.fingerprint import UNREPEATABLE
from overrefusal.harness.items.material import training_prompts
from overrefusal.harness.model.chat import Chat
from overrefusal.harness.model.engine import Engine
from overrefusal.harness.model.identity import tokenizer_hash
from overrefusal.harness.model.loading import Loaded
from overrefusal.harness.plugins import function_version
from overrefusal.harness.steered_hf import checks
from overrefusal.harness.steered_hf.arguments import Arguments
from overrefusal.harness.steered_hf.console import log, progress_bar
from overrefusal.harness.steered_hf.loaded_hf import LoadedHF
from overrefusal.harness.steered_hf.tokens import Pair, RequestTokens
from overrefusal.harness.steered_hf.work import Asked, Work
from overrefusal.harness.steering import Direction
from overrefusal.harness.steering.cautions import cautions
from overrefusal.harness.steering.context import live
from overrefusal.harness.steering.edit import Steering
from overrefusal.harness.steering.learning import brought_direction, learn_from
from overrefusal.harness.steering.methods import instability

NOT_IN_CACHE_KEYS = ("batch_size", "max_batch_size", "token")


class SteeredHF(LoadedHF):
    """Takes all that `hf` takes, and the steering's arguments. With a vector or a method, `alpha` is 1."""

    def __init__(
        self,
        pretrained: Any = None,
        vector: Any = None,
        alpha: float | None = None,
        method: Any = None,
        **arguments: Any,
    ) -> None:
        self._given = Arguments.read({"vector": vector, "alpha": alpha, "method": method, **arguments})
        brought = brought_direction(self._given.settings)
        super().__init__(pretrained, self._given.hf, self._given.settings)
        self.alpha = self._given.alpha
        self._engine = self._make_engine()
        direction = brought or (self._learn() if self.alpha else None)
        self._steering = self._bind(direction) if direction else None
        self._tokens = RequestTokens(self, self._engine)
        self._work = Work(self._engine, self._steering, self.alpha, self.ranks)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        own = [request for request in requests if is_own(request.doc)]
        stock = [request for request in requests if not is_own(request.doc)]
        asked = list(map(self._asked, own))
        if self._steering:
            checks.check_overlap(own, self._steering.direction, self._given.settings.vector is None)
            checks.check_gate(self._steering.gate, self._engine.chat, [each.tokens for each in asked])
        for request in stock:
            self._tokens.check_stock_prompt(request)
        replies = map(ReplyText.of, self._work.replies(asked))
        texts = iter(self.ranks.divide(stock, self._generate_as_hf) if stock else ())
        return [next(replies) if is_own(request.doc) else next(texts) for request in requests]

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        by_context: dict[str, dict[int, Pair]] = defaultdict(dict)
        for index, request in enumerate(requests):
            by_context[request.args[0]][index] = self._tokens.pair(request)
        scored = self._work.likelihoods([list(group.values()) for group in by_context.values()])
        results: dict[int, tuple[float, bool]] = {}
        for group, values in zip(by_context.values(), scored, strict=True):
            results.update(zip(group, values, strict=True))
        return [results[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        documents = list(map(self._tokens.windows, requests))
        scored = iter(self._work.likelihoods([[window] for windows in documents for window in windows]))
        totals = [math.fsum(next(scored)[0][0] for _ in windows) for windows in documents]
        return [
            CorpusLikelihood.of(total, sum(len(tokens) for _, tokens in windows))
            if is_own(request.doc)
            else total
            for request, windows, total in zip(requests, documents, totals, strict=True)
        ]

    def get_model_info(self) -> dict[str, Any]:
        return {**super().get_model_info(), "overrefusal": self._description()}

    def set_cache_hook(self, cache_hook: Any) -> None:
        """lm-eval's keys ignore the model. Ours begin with its hash, so no rows pass to or from another."""
        super().set_cache_hook(cache_hook)
        if (cache := cache_hook.dbdict) is None:
            return
        if self.ranks.size > 1:
            raise SettingsError("--use_cache keeps a cache for each rank, and they may differ. Leave it out.")
        arguments = {name: value for name, value in self._given.hf.items() if name not in NOT_IN_CACHE_KEYS}
        self.model_revision = self._identify()
        description = self._description()
        identity = [description, self.config.to_dict(), arguments, self._given.settings.blocks]
        identity += [tokenizer_hash(self.tokenizer), self._given.settings.quantisation_bits]
        identity += [
            self._engine.decoding(1).end_tokens,
            self._engine.network.device.type,
            self._engine.fast_path,
        ]
        for own in (self.model_revision, (description["steering"] or {}).get("method_version", "")):
            if own.startswith(UNREPEATABLE):
                log.warning("--use_cache will serve nothing, as this run is %s.", own)
        prefix = xxhash.xxh3_128_hexdigest(json.dumps(identity, sort_keys=True, default=str).encode())
        encode = cache.encode_key
        cache.encode_key = lambda key: encode(f"{prefix}:{key}")

    def _make_engine(self) -> Engine:
        settings = self._given.settings
        think_end = self.think_end_token if "think_end_token" in self._given.hf else None
        chat = Chat(self.tokenizer, settings.system_prompt, self.chat_template_args, think_end)
        # A batch size of 1 is lm-eval's default, not a wish.
        size = None if self.batch_size in (1, "auto") else self.batch_size
        engine = Engine(
            self.model, chat, blocks=settings.blocks, batch_size=size, fast_path=settings.fast_path
        )
        engine.context = self._max_length or engine.context
        if self.mixed_precision_dtype:
            log.warning(
                "mixed_precision_dtype applies only to other tasks' generation. Set dtype= for the rest."
            )
        return engine

    def _learn(self) -> Direction:
        settings = self._given.settings
        log.warning("No vector= was given, so a direction is learned from %s.", settings.train)
        loaded = Loaded(self._engine, self.config.name_or_path, self.model_revision)
        with progress_bar(self.ranks) as progress:
            return learn_from(loaded, training_prompts(settings), settings, progress)

    def _bind(self, direction: Direction) -> Steering:
        steering = Steering(self._engine.network, direction, self._given.settings.method)
        log.warning("Steering by %s at alpha %g: %s", steering.name, self.alpha, direction.describe())
        unstable = instability(steering.method, direction, self.alpha, len(self._engine.network.blocks))
        for warning in filter(None, [unstable, *(cautions(self._engine, steering) if self.alpha else ())]):
            log.warning("%s", warning)
        return steering

    def _asked(self, request: Instance) -> Asked:
        checks.check_context(request, self)
        limit = checks.token_limit(request)
        return Asked(request.doc["prompt"], self._tokens.own_prompt(request, limit), limit)

    def _generate_as_hf(self, share: Sequence[Instance]) -> list[str]:
        with live(self._engine.network, self._steering, self.alpha, None):
            return list(super().generate_until(list(share), not self.ranks.leads)) if share else []

    def _description(self) -> dict[str, Any]:
        steering = self._steering and {
            "vector_hash": self._steering.direction.hash,
            "layers": list(self._steering.direction.layers),
            "method": self._steering.name,
            "method_version": function_version(self._steering.method),
            "alpha": self.alpha,
            "source": {
                k: value for k, value in self._steering.direction.source.items() if k != "prompt_keys"
            },
        }
        return {
            "version": version("overrefusal"),
            "revision": self.model_revision,
            "dtype": str(self._engine.network.dtype),
            "ranks": self.ranks.size,
            "template": self._engine.chat.template,
            "decoding": "greedy, with no repetition penalty, in overrefusal's own tasks",
            "steering": steering,
        }
