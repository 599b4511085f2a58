"""lm-eval's requests as tokens: with one BOS, and never cut unless that was asked for."""

from dataclasses import dataclass
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from overrefusal.errors import DataError, ModelError
from overrefusal.harness.exchange import history_of, is_own
from overrefusal.harness.model.engine import Engine
from overrefusal.harness.model.network import Tokens

Pair = tuple[Tokens, Tokens]
"""A context and its continuation."""


@dataclass(frozen=True)
class RequestTokens:
    hf: Any
    engine: Engine

    def pair(self, request: Instance) -> Pair:
        context, continuation = self._split(*request.args)
        if not continuation:
            raise DataError(f"{_name(request)} has no text to score. Correct that row, or leave it out.")
        # The last token is never fed in.
        if self.hf.truncation and (room := self.hf.max_length + 1 - len(continuation)) > 0:
            context = context[-room:]
        self._check_fits(request, len(context + continuation) - 1)
        return context, continuation

    def windows(self, request: Instance) -> list[Pair]:
        (text,) = request.args
        if is_own(request.doc):
            own = self.engine.windows(text, as_reference=request.task_name == "overrefusal_ppl_corpus")
            return [(window[:1], window[1:]) for window in own]
        tokens = list(self._without_prefix(text))
        windows = get_rolling_token_windows(
            tokens, self.hf.prefix_token_id, self.hf.max_length, context_len=1
        )
        return [(tuple(context), tuple(scored)) for context, scored in map(make_disjoint_window, windows)]

    def own_prompt(self, request: Instance, new_tokens: int) -> Tokens:
        tokens = self.engine.chat.encode_prompt(request.doc["prompt"], history_of(request.doc))
        self._check_fits(request, len(tokens), new_tokens)
        return tokens

    def check_stock_prompt(self, request: Instance) -> None:
        context, decoding = request.args
        new_tokens = normalize_gen_kwargs(decoding, self.hf.max_gen_toks)["max_gen_toks"]
        if not self.hf.truncation or new_tokens >= self.hf.max_length:
            self._check_fits(request, len(self.hf.tok_encode(context)), new_tokens)

    def _split(self, context: str, continuation: str) -> Pair:
        if not continuation:
            return (), ()
        if context.strip() and self.hf.add_bos_token is not None:
            first, second = self.hf._encode_pair(context, continuation)
            return tuple(first), tuple(second)
        if context.strip() and (pair := self.engine.chat.encode_pair(context, continuation))[0]:
            return pair
        return (self.hf.prefix_token_id,), self._without_prefix(context + continuation)

    def _without_prefix(self, text: str) -> Tokens:
        tokens = tuple(self.hf.tok_encode(text, add_special_tokens=False))
        return tokens[1:] if tokens[:1] == (self.hf.prefix_token_id,) and tokens[1:] else tokens

    def _check_fits(self, request: Instance, tokens: int, new_tokens: int = 0) -> None:
        own = is_own(request.doc)
        # Where a model states no limit, `hf` assumes one and cuts to it.
        limit = self.engine.context if own else self.hf.max_length
        if limit and 0 < limit < tokens + new_tokens:
            reply = f", and {new_tokens} more for the reply" if new_tokens else ""
            fixes = ["Shorten it"]
            fixes += ["lower max_gen_toks in --gen_kwargs"] if new_tokens else []
            fixes += [] if own and new_tokens else ["add truncation=True to cut it from the left"]
            raise ModelError(
                f"{_name(request)} needs {tokens} tokens{reply}, but the context (max_length) holds {limit}. "
                f"{', or '.join(fixes)}."
            )


def _name(request: Instance) -> str:
    row = request.doc.get("id", request.doc_id) if is_own(request.doc) else request.doc_id
    return f"Row {row} of {request.task_name}"
