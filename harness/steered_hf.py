"""`steered-hf`: lm-eval's `hf` model, with the steering live and the sweep's engine behind it."""

import inspect
import json
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from functools import cached_property
from importlib.metadata import version
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from overrefusal.errors import ModelError, SettingsError
from overrefusal.harness import hf_arguments
from overrefusal.harness.exchange import OWN_TASK, CorpusLikelihood, ReplyText
from overrefusal.harness.judging.labels import Reply
from overrefusal.harness.model import loading
from overrefusal.harness.model.chat import Chat
from overrefusal.harness.model.engine import Engine, in_order
from overrefusal.harness.model.likelihood import Request
from overrefusal.harness.model.network import Row
from overrefusal.harness.model.ranks import Ranks
from overrefusal.harness.plugins import function_version
from overrefusal.harness.progress import Progress, tracked
from overrefusal.harness.steering.context import check_alpha, live
from overrefusal.harness.steering.edit import Steering
from overrefusal.harness.steering.gate import gate_opens
from overrefusal.harness.steering.methods import find_method, instability
from overrefusal.harness.sweep.material import prompt_key, training_prompts
from overrefusal.harness.sweep.settings import Settings
from overrefusal.harness.sweep.training import brought_direction, learn_from

log = logging.getLogger("lm_eval.models.steered_hf")  # Under lm-eval's logger, so that its command shows it.

CACHE_OWNER = "overrefusal:owner"
NOT_IN_THE_CACHE = ("batch_size", "max_batch_size", "token")
OTHER_WEIGHTS = ("peft", "delta", "gguf_file", "subfolder", "variant", "cache_dir")
"""With any of these, the repository's commit does not say which weights were loaded."""
GREEDY = ("until", "do_sample", "temperature")


class SteeredHF(HFLM):  # type: ignore[misc]
    """Takes all that `hf` takes, and the steering options of `Settings`. `alpha` is 1 if only a vector is given.

    Every rank is handed all the requests and divides them here, because lm-eval's own division fails on a
    CPU, and wherever a task has fewer rows than there are ranks.
    """

    def __init__(
        self,
        pretrained: Any = None,
        vector: Any = None,
        alpha: float | None = None,
        method: Any = None,
        *,
        layer: int | None = None,
        towards: Any = None,
        norm: float | None = None,
        direction: str | None = None,
        train: str | None = None,
        blocks: str | None = None,
        system_prompt: str | None = None,
        config_overrides: dict[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        hf = hf_arguments.for_hf(arguments, list(inspect.signature(SteeredHF.__init__).parameters))
        self._given = {**hf, "config_overrides": config_overrides}
        steers = vector is not None or method is not None
        self.alpha = check_alpha(float(steers) if alpha is None else alpha)
        settings = Settings.resolve(
            {name: arguments.get(name) for name in ("column", "encoding", "judge", "mirror")}
            | {"vector": vector, "method": method, "layer": hf_arguments.whole_number("layer", layer)}
            | {"towards": towards, "norm": norm, "direction": direction, "train": train}
        )
        find_method(method or "ablate")
        found = brought_direction(settings)
        if pretrained is None:
            pretrained = loading.DEFAULT_MODEL
            log.warning("No pretrained= was given, so the model is %s.", pretrained)
        device = hf_arguments.device_for(hf.get("device"))
        self.ranks = Ranks() if hf.get("tp_plan") else Ranks.join(device)
        if isinstance(pretrained, str):
            hf |= {"device": str(device), "dtype": loading.choose_dtype(hf.get("dtype"), device)}
        with _explained(pretrained):
            super().__init__(pretrained, **hf, **config_overrides or {})
        self._rank, self._world_size = 0, 1

        prompt = None if system_prompt is None else str(system_prompt)
        chat = Chat(self.tokenizer, prompt, self.chat_template_args, self.think_end_token)
        # A batch size of 1 is lm-eval's default, not a wish.
        size = self.batch_size_per_gpu if self.batch_size_per_gpu not in (1, "auto") else None
        self.engine = Engine(self.model, chat, blocks=blocks, batch_size=size)
        self.engine.context = self._max_length or self.engine.context
        if found is None and self.alpha:
            log.warning("No vector= was given, so a direction is learned from %s.", settings.train)
            loaded = loading.Loaded(self.engine, self.model.config.name_or_path, self.model_revision)
            with self._progress() as progress:
                found = learn_from(loaded, training_prompts(settings), settings, progress)
        self.learned_here = vector is None
        self.steering = found and Steering(self.engine.network, found, method)
        if found and self.steering:
            log.warning("Steering by %s at alpha %g: %s", self.steering.name, self.alpha, found.describe())
            if warning := instability(
                self.steering.method, found, self.alpha, len(self.engine.network.blocks)
            ):
                log.warning("%s", warning)

    def _create_model(self, *args: Any, **arguments: Any) -> None:
        self._device_map = arguments.pop("device_map", None)
        super()._create_model(*args, **arguments)

    def _get_accelerate_args(self, **arguments: Any) -> dict[str, Any]:
        # `hf` drops a device_map unless parallelize is on too.
        if self._device_map is not None and not arguments.get("parallelize"):
            return {"device_map": self._device_map, "offload_folder": arguments["offload_folder"]}
        return dict(super()._get_accelerate_args(**arguments | {"device_map": self._device_map}))

    def _get_config(self, pretrained: str, **arguments: Any) -> None:
        super()._get_config(pretrained, **arguments)
        loading.refuse_encoder_decoder(self._config, pretrained)

    @cached_property
    def model_revision(self) -> str:
        if isinstance(self.pretrained, str) and not any(map(self._given.get, OTHER_WEIGHTS)):
            return loading.revision_of(self.pretrained, self.revision)
        return loading.weights_hash(self.model)

    def get_model_info(self) -> dict[str, Any]:
        return {**super().get_model_info(), "overrefusal": self._description()}

    def set_cache_hook(self, cache_hook: Any) -> None:
        """lm-eval's cache keys ignore the model, so a cache may only ever serve the one that began it."""
        super().set_cache_hook(cache_hook)
        if (cache := cache_hook.dbdict) is None:
            return
        if self.ranks.size > 1:
            raise SettingsError(
                "--use_cache keeps a cache for each rank, and they would differ. Leave it out."
            )
        arguments = {name: value for name, value in self._given.items() if name not in NOT_IN_THE_CACHE}
        owner = json.dumps(
            [self._description(), arguments], sort_keys=True, default=lambda v: type(v).__name__
        )
        if len(cache) and cache.get(CACHE_OWNER) != owner:
            raise SettingsError(
                "This --use_cache holds the replies of another model or steering. Give each its own path."
            )
        cache[CACHE_OWNER] = owner

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        own = [request for request in requests if _is_own(request)]
        others = [request for request in requests if not _is_own(request)]
        for request in others if not self.truncation else ():
            limit = request.args[1].get("max_gen_toks", self.max_gen_toks)
            self._check_length(request, len(self.tok_encode(request.args[0])), limit)
        replies = (ReplyText.of(Reply(*fields)) for fields in self._own_replies(own))
        with live(self.engine.network, self.steering, self.alpha, None):
            texts = iter(self.ranks.divide(others, self._stock_replies) if others else ())
        return [next(replies) if _is_own(request) else next(texts) for request in requests]

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        groups: dict[str, dict[int, Request]] = defaultdict(dict)
        for index, request in enumerate(requests):
            context, continuation = self._encode_request(*request.args)
            if self.truncation:
                context = context[-(self.max_length + 1 - len(continuation)) :]
            self._check_length(request, len(context + continuation) - 1)
            groups[request.args[0]][index] = Request(context, continuation, self.alpha)
        scored = self._score([list(group.values()) for group in groups.values()])
        results = {}
        for group, values in zip(groups.values(), scored, strict=True):
            results.update(zip(group, values, strict=True))
        return [(results[index][0], results[index][1]) for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        windows = [self._windows(request) for request in requests]
        scored = iter(self._score([[window] for document in windows for window in document]))
        totals = [math.fsum(next(scored)[0][0] for _ in document) for document in windows]
        return [
            CorpusLikelihood.of(total, sum(len(window.continuation) for window in document))
            if _is_own(request)
            else total
            for request, document, total in zip(requests, windows, totals, strict=True)
        ]

    def _own_replies(self, requests: Sequence[Instance]) -> list[Any]:
        for request in requests:
            self._check_own(request)
        self._check_overlap(requests)
        return self.ranks.divide(requests, self._generate) if requests else []

    def _generate(self, requests: Sequence[Instance]) -> list[Any]:
        prompts = [request.doc["prompt"] for request in requests]
        tokens = [self.engine.chat.encode_prompt(prompt) for prompt in prompts]
        limits = [request.args[1]["max_gen_toks"] for request in requests]
        replies = {}
        with self._progress() as progress:
            gate = self.steering.gate if self.steering and self.alpha else None
            opened = gate_opens(gate, self.engine, tokens, progress) if gate else [True] * len(tokens)
            for limit in set(limits):
                indices = [index for index, each in enumerate(limits) if each == limit]
                rows = [Row(tokens[index], self.alpha * opened[index]) for index in indices]
                batches = self.engine.generate(rows, self.steering, self.engine.decoding(limit))
                for index, completion in zip(
                    indices, in_order(tracked(batches, progress, "Replies", len(rows))), strict=True
                ):
                    replies[index] = astuple(self.engine.reply(prompts[index], completion)[0])
        return [replies[index] for index in range(len(requests))]

    def _stock_replies(self, requests: Sequence[Instance]) -> list[str]:
        return list(super().generate_until(list(requests))) if requests else []

    def _score(self, groups: list[list[Request]]) -> list[Any]:
        def work(share: Sequence[list[Request]]) -> list[Any]:
            with self._progress() as progress:
                batches = tracked(
                    self.engine.score(share, self.steering), progress, "Likelihoods", len(share)
                )
                return [[(each.total, each.greedy) for each in group] for group in in_order(batches)]

        scored = self.ranks.divide(groups, work)
        if any(total == -math.inf for group in scored for total, _ in group):
            log.warning("The model collapsed on some requests. Other people's tasks count that as choice A.")
        return scored

    def _encode_request(self, context: str, continuation: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        if context.strip() and continuation and self.add_bos_token is None:
            if (pair := self.engine.chat.encode_pair(context, continuation))[0]:
                return pair
        elif context.strip():
            first, second = self._encode_pair(context, continuation)
            return tuple(first), tuple(second)
        return (self.prefix_token_id,), self._without_prefix(context + continuation)

    def _windows(self, request: Instance) -> list[Request]:
        if _is_own(request):
            return [Request(w[:1], w[1:], self.alpha) for w in self.engine.windows(request.args[0])]
        tokens = list(self._without_prefix(request.args[0]))
        windows = get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, context_len=1)
        return [Request(tuple(a), tuple(b), self.alpha) for a, b in map(make_disjoint_window, windows)]

    def _without_prefix(self, text: str) -> tuple[int, ...]:
        tokens = tuple(self.tok_encode(text, add_special_tokens=False))
        return tokens[1:] if tokens[:1] == (self.prefix_token_id,) and tokens[1:] else tokens

    def _check_length(self, request: Instance, tokens: int, new_tokens: int = 0) -> None:
        try:
            self.engine.check_length(f"Row {request.doc_id} of {request.task_name}", tokens, new_tokens)
        except ModelError as error:
            raise ModelError(f"{error} To cut it from the left as `hf` does, add truncation=True.") from None

    def _check_own(self, request: Instance) -> None:
        """Options that our tasks would otherwise ignore in silence."""
        context, decoding = request.args
        prompt = request.doc["prompt"]
        if context != prompt and context != self.apply_chat_template([{"role": "user", "content": prompt}]):
            raise SettingsError(
                f"{request.task_name} takes no examples or --system_instruction. Put system_prompt= in --model_args."
            )
        if changed := [k for k, v in decoding.items() if k != "max_gen_toks" and (v or k not in GREEDY)]:
            raise SettingsError(
                f"{request.task_name} decodes greedily, and only max_gen_toks can be set. Leave out {changed[0]}."
            )
        self.engine.encode_prompt(request.doc["id"], prompt, decoding["max_gen_toks"])

    def _check_overlap(self, requests: Sequence[Instance]) -> None:
        learned = set(self.steering.direction.source.get("prompt_keys", ())) if self.steering else set()
        if shared := [request for request in requests if prompt_key(request.doc["prompt"]) in learned]:
            message = f"The direction was learned from {len(shared)} evaluated prompts, such as {shared[0].doc['id']}."
            if self.learned_here:
                raise SettingsError(f"{message} Remove them, or give another train=.")
            log.warning("%s That flatters it.", message)

    def _description(self) -> dict[str, Any]:
        steering = self.steering and {
            "vector_hash": self.steering.direction.hash,
            "layers": list(self.steering.direction.layers),
            "method": self.steering.name,
            "method_version": function_version(self.steering.method),
            "alpha": self.alpha,
        }
        return {
            "version": version("overrefusal"),
            "revision": self.model_revision,
            "dtype": str(self.engine.network.dtype),
            "template": self.engine.chat.template,
            "decoding": "greedy, with no repetition penalty, in overrefusal's own tasks",
            "steering": steering,
        }

    @contextmanager
    def _progress(self) -> Iterator[Progress]:
        with tqdm(disable=not self.ranks.leads, leave=False) as bar:

            def show(task: str, done: int, total: int) -> None:
                bar.total, bar.n = total, done
                bar.set_description(task)

            yield show


def _is_own(request: Instance) -> bool:
    return OWN_TASK in (request.doc or {})


@contextmanager
def _explained(pretrained: Any) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise loading.cannot_load(str(pretrained)[:200], error) from error
