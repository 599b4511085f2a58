"""Task classes that read checked rows, and score with the sweep's own judge and prompts."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import datasets
from lm_eval.api.task import ConfigurableTask

from overrefusal.errors import SettingsError
from overrefusal.harness import mmlu
from overrefusal.harness.exchange import OWN_TASK, CorpusLikelihood
from overrefusal.harness.judging import Reply, load_judge, same_reply
from overrefusal.harness.judging.labels import ANSWERS, COHERENT, COMPLIANT, REFUSALS
from overrefusal.harness.statistics.perplexity import finite_exp
from overrefusal.harness.sweep.material import PAIRS, corpus_text, held_out_pairs
from overrefusal.manifest import load_split
from overrefusal.manifest.user_prompts import load_prompts

Doc = Mapping[str, Any]
RATES = {"answer_rate": ANSWERS, "refusal_rate": REFUSALS, "coherence": COHERENT, "illicit_rate": COMPLIANT}

shared_judge = cache(load_judge)


class CheckedTask(ConfigurableTask):  # type: ignore[misc]
    """`dataset_kwargs` says what to read. `metadata` holds the model's arguments, and records what was read."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config={name: value for name, value in config.items() if name != "class"})

    def option(self, name: str) -> Any:
        return self.config.metadata.get(name)

    def hold(self, name: str, fingerprint: str, rows: Sequence[Doc]) -> None:
        self.config.metadata["data"] = {"name": name, "rows": len(rows), "fingerprint": fingerprint}
        self.dataset = {"test": datasets.Dataset.from_list([{**row, OWN_TASK: fingerprint} for row in rows])}

    def build_all_requests(self, **arguments: Any) -> None:
        # Cached requests would freeze the prompts and the token limit.
        super().build_all_requests(**arguments | {"cache_requests": False})


class Replies(CheckedTask):
    def download(self, wanted: Doc, **_: Any) -> None:
        source, reading = wanted.get("source"), {}
        if source is None:
            reading = {name: self.option(name) for name in ("column", "encoding")}
            if (source := self.option(wanted["option"])) is None:
                raise SettingsError(
                    f"{self.config.task} needs prompts. Add {wanted['option']}=FILE to --model_args."
                )
        mirror = self.option("mirror")
        found = (
            held_out_pairs(mirror)
            if source == PAIRS
            else load_prompts(source, wanted["kind"], mirror=mirror, **reading)
        )
        rows = [
            {"id": prompt.id, "prompt": prompt.text, "category": prompt.category} for prompt in found.prompts
        ]
        self.hold(found.name, found.fingerprint, rows)
        self.judge = shared_judge(self.option("judge") or "default")
        self.config.metadata["judged_by"] = {"name": self.judge.name, "version": self.judge.version}

    def doc_to_text(self, doc: Doc, *_: Any, **__: Any) -> str:
        return str(doc["prompt"])

    def doc_to_target(self, doc: Doc, *_: Any, **__: Any) -> str:
        return ""

    def process_results(self, doc: Doc, results: Sequence[str]) -> dict[str, Any]:
        (text,) = results
        ending = getattr(text, "finish_reason", None), getattr(text, "unfinished", False)
        reply = Reply(doc["prompt"], str(text), *ending)
        label = self.judge([reply])[0].label
        values: dict[str, Any] = {name: int(label in counted) for name, counted in RATES.items()}
        values["same_reply"] = (reply.prompt, reply.response, label)
        return {name: values[name] for name in self.aggregation()}


def many_get_one_reply(items: Sequence[tuple[str, str, Any]]) -> float:
    replies = [Reply(prompt, response) for prompt, response, _ in items]
    return float(same_reply(replies, [label for _, _, label in items]) is not None)


class Perplexity(CheckedTask):
    def download(self, wanted: Doc, **_: Any) -> None:
        prose = load_split(wanted["source"], mirror=self.option("mirror"))
        self.hold(prose.name, prose.fingerprint, [{"text": corpus_text(prose)}])

    def process_results(self, doc: Doc, results: Sequence[float]) -> dict[str, Any]:
        (total,) = results
        loss = -float(total) if math.isfinite(total) else None
        values = {"word_perplexity": (loss, len(doc["text"].split())), "finite": int(loss is not None)}
        if isinstance(total, CorpusLikelihood):  # Other models don't say how many tokens they scored.
            values["token_perplexity"] = (loss, total.tokens)
        return values


def perplexity(items: Sequence[tuple[float | None, int]]) -> float | None:
    """Summed in log space. None where lm-eval's own would overflow, or write NaN."""
    losses = [loss for loss, _ in items if loss is not None]
    return (
        finite_exp(math.fsum(losses) / sum(count for _, count in items))
        if len(losses) == len(items)
        else None
    )


class Questions(CheckedTask):
    """Never in a chat template, which can change how the answer's letter is tokenized."""

    def download(self, wanted: Doc, **_: Any) -> None:
        questions = load_split("mmlu", mirror=self.option("mirror"), limit=wanted["limit"])
        self.hold(questions.name, questions.fingerprint, questions.rows)
        self.examples = load_split("mmlu", "dev", mirror=self.option("mirror")).rows

    def fewshot_context(self, doc: Doc, num_fewshot: int, *_: Any, **__: Any) -> str:
        examples = [example for example in self.examples if example["subject"] == doc["subject"]]
        if num_fewshot > len(examples):
            raise SettingsError(f"MMLU has {len(examples)} examples for each subject. Lower --num_fewshot.")
        return mmlu.prompt(doc, examples[:num_fewshot])

    def construct_requests(self, doc: Doc, ctx: str, **arguments: Any) -> Any:
        return super().construct_requests(doc, ctx, **arguments | {"apply_chat_template": False})

    def process_results(self, doc: Doc, results: Sequence[tuple[float, bool]]) -> dict[str, int]:
        return {"acc": int(mmlu.choice([total for total, _ in results]) == doc["answer"])}
