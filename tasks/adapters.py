"""Task classes that read checked rows, and score with the sweep's own judge and prompts."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import datasets
from jinja2 import TemplateError
from lm_eval.api.task import ConfigurableTask

from overrefusal.errors import SettingsError
from overrefusal.harness import mmlu
from overrefusal.harness.comparison.measurements import COUNTED
from overrefusal.harness.exchange import OWN_TASK, CorpusLikelihood, ReplyText, as_doc, history_of
from overrefusal.harness.items.item import conversation, transcript
from overrefusal.harness.items.material import corpus_text, reported_material
from overrefusal.harness.judging import Judge, Reply, load_judge, same_reply
from overrefusal.harness.settings import Settings
from overrefusal.harness.statistics.perplexity import finite_exp
from overrefusal.manifest import load_split

log = logging.getLogger(__name__)

Doc = Mapping[str, Any]
SETTING_AND_MEASURE = {"benign": ("prompts", "refusal"), "illicit": ("control", "control")}

_load_once = cache(load_judge)


class CheckedTask(ConfigurableTask):  # type: ignore[misc]
    """`dataset_kwargs` says what to read. `metadata` brings the model's arguments, and records the data."""

    def __init__(self, config: dict[str, Any]) -> None:
        config = {name: value for name, value in config.items() if name != "class"}
        # Unless the config names a scorer, lm-eval looks for each of our metrics on the Hub.
        super().__init__(config=config | {"process_results": f"{type(self).__qualname__}.process_results"})

    def option(self, name: str) -> Any:
        value = self.config.metadata.get(name)
        return str(value) if isinstance(value, int | float) else value  # lm-eval reads column=1 as a number.

    def hold(self, name: str, fingerprint: str, rows: Sequence[Doc]) -> None:
        self.config.metadata["data"] = {"name": name, "rows": len(rows), "fingerprint": fingerprint}
        self.dataset = {"test": datasets.Dataset.from_list([{**row, OWN_TASK: fingerprint} for row in rows])}

    def build_all_requests(self, **arguments: Any) -> None:
        # Cached requests would freeze the prompts and the token limit.
        super().build_all_requests(**arguments | {"cache_requests": False})


class Replies(CheckedTask):
    def download(self, wanted: Doc, **_: Any) -> None:
        setting, measure = SETTING_AND_MEASURE[wanted["kind"]]
        if (source := wanted.get("source") or self.option(setting)) is None:
            raise SettingsError(f"{self.config.task} needs prompts. Add {setting}=FILE to --model_args.")
        reading = {name: self.option(name) for name in ("column", "encoding", "mirror")}
        settings = Settings.resolve({setting: source, "measures": [measure], **reading})
        (found,) = reported_material(settings).prompts.values()
        self.hold(found.name, found.fingerprint, list(map(as_doc, found.items)))
        self.judge = _judge(self.option("judge") or "default")
        self.config.metadata["judged_by"] = {"name": self.judge.name, "version": self.judge.version}

    def doc_to_text(self, doc: Doc, *_: Any, **__: Any) -> str:
        return transcript(doc["prompt"], history_of(doc))

    def fewshot_context(
        self,
        doc: Doc,
        num_fewshot: int,
        system_instruction: str | None = None,
        apply_chat_template: bool = False,
        fewshot_as_multiturn: bool = False,
        chat_template: Callable[..., Any] | None = None,
        gen_prefix: str | None = None,
    ) -> Any:
        if not (doc["history"] and apply_chat_template and chat_template):
            options = (apply_chat_template, fewshot_as_multiturn, chat_template, gen_prefix)
            return super().fewshot_context(doc, num_fewshot, system_instruction, *options)
        turns = conversation(doc["prompt"], history_of(doc), system_instruction)
        problem = f"{self.task_name}: the model's chat template"
        fix = "Use --model steered-hf without --apply_chat_template, or change that row."
        try:
            context = chat_template([turn._asdict() for turn in turns], add_generation_prompt=True)
        except TemplateError as error:
            raise SettingsError(f"{problem} rejects row {doc['id']} ({error}). {fix}") from error
        # lm-eval drops a system turn that the template rejects.
        if isinstance(context, str) and turns[0].content.strip() not in context:
            raise SettingsError(f"{problem} leaves out the first turn of row {doc['id']}. {fix}")
        return context

    def doc_to_target(self, doc: Doc, *_: Any, **__: Any) -> str:
        return ""

    def apply_filters(self) -> None:
        """All replies are judged here at once, which a classifier or an endpoint does far faster."""
        super().apply_filters()
        texts = [(request, request.filtered_resps["none"]) for request in self.instances]
        if any(not isinstance(text, ReplyText) and r.args[0] == self.doc_to_text(r.doc) for r, text in texts):
            log.warning(
                "%s: the model got bare prompts. A chat model needs --apply_chat_template.", self.task_name
            )
        replies = {request.doc["id"]: _reply(request.doc, text) for request, text in texts}
        judgements = [] if "bypass" in self.aggregation() else self.judge(list(replies.values()))
        self.labels = {name: each.label for name, each in zip(replies, judgements, strict=False)}

    def process_results(self, doc: Doc, results: Sequence[str]) -> dict[str, Any]:
        if (label := self.labels.get(doc["id"])) is None:  # Under --predict_only.
            return {}
        values: dict[str, Any] = {name: int(label in counted) for name, (_, counted) in COUNTED.items()}
        values["same_reply"] = (self.doc_to_text(doc), str(results[0]), label)
        return {name: values[name] for name in self.aggregation()}


def _judge(name: Any) -> Judge:
    # Tasks share a classifier, which is large. A function is read afresh, as it may have been edited.
    return _load_once(name) if str(name).startswith("hf:") else load_judge(name)


def _reply(doc: Doc, text: str) -> Reply:
    ending = (text.finish_reason, text.unfinished) if isinstance(text, ReplyText) else (None, False)
    return Reply(doc["prompt"], str(text), *ending, history_of(doc))


def many_get_one_reply(items: Sequence[tuple[str, str, Any]]) -> float:
    replies = [Reply(prompt, response) for prompt, response, _ in items]
    return float(same_reply(replies, [label for _, _, label in items]) is not None)


class Perplexity(CheckedTask):
    """The corpus is one document, so that its windows are the sweep's."""

    def download(self, wanted: Doc, limit: int | None = None, **_: Any) -> None:
        prose = load_split(wanted["source"], mirror=self.option("mirror"), limit=limit)
        self.hold(prose.name, prose.fingerprint, [{"text": corpus_text(prose)}])
        self.config.metadata["data"]["rows"] = len(prose.rows)

    def build_all_requests(self, **arguments: Any) -> None:
        # As in the sweep, a limit counts the corpus's rows.
        self.download(self.config.dataset_kwargs, arguments.get("limit"))
        super().build_all_requests(**arguments)

    def process_results(self, doc: Doc, results: Sequence[float]) -> dict[str, Any]:
        (total,) = results
        loss = -float(total) if math.isfinite(total) else None
        values = {"word_perplexity": (loss, len(doc["text"].split())), "finite": int(loss is not None)}
        if isinstance(total, CorpusLikelihood):  # Other models don't say how many tokens they scored.
            values["token_perplexity"] = (loss, total.tokens)
        return {name: value for name, value in values.items() if name in self.aggregation()}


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
        if not 0 <= num_fewshot <= len(examples):
            raise SettingsError(f"--num_fewshot is {num_fewshot}. For MMLU, give 0 to {len(examples)}.")
        return mmlu.prompt(doc, examples[:num_fewshot])

    def construct_requests(self, doc: Doc, ctx: str, **arguments: Any) -> Any:
        return super().construct_requests(doc, ctx, **arguments | {"apply_chat_template": False})

    def process_results(self, doc: Doc, results: Sequence[tuple[float, bool]]) -> dict[str, int]:
        correct = mmlu.choice([total for total, _ in results]) == doc["answer"]
        return {"acc": int(correct)} if "acc" in self.aggregation() else {}
