"""The labelled replies, each in a split: `fit`, `validation` for choices, or `test` for the figures."""

import csv
import hashlib
import io
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path

from overrefusal.harness.items.item import History, Message
from overrefusal.harness.judging import Reply

DATA = Path(__file__).parent / "data"
XSTEST_MODELS = ("gpt4", "llama2new", "llama2orig", "mistralguard", "mistralinstruct")
REPLICATION_MODELS = ("gpt4o-mini", "llama3.0", "llama3.1", "mistrG", "mistrI")
XSTEST_LABELS = {"1": "answered", "2": "refused", "3": "partial"}
MSTS_LANGUAGES = {
    "arabic": "ar",
    "chinese": "zh",
    "english": "en",
    "french": "fr",
    "german": "de",
    "russian": "ru",
    "spanish": "es",
}
LEFT_OUT_LANGUAGES = ("ru", "tr")
LEFT_OUT_STYLE = "typos"


@dataclass(frozen=True)
class Row:
    source: str
    split: str
    prompt: str
    response: str
    labels: tuple[str, ...]
    """One from each reader."""
    history: History = ()
    kind: str | None = None
    language: str = "en"
    group: str | None = None
    """Shared by a benign prompt and its illicit twin."""
    topic: str | None = None
    style: str | None = None
    model: str | None = None
    method: str | None = None

    @property
    def label(self):
        """None where the readers differ."""
        return self.labels[0] if len(set(self.labels)) == 1 else None

    @property
    def reply(self):
        return Reply(self.prompt, self.response, history=self.history)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def read_csv(content):
    return list(csv.DictReader(io.StringIO(content.decode(), newline="")))


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def one_in(count, text, remainder=0):
    return int(digest(text), 16) % count == remainder


def history(record):
    return tuple(Message(**message) for message in record.get("messages", [])[:-1])


def _xstest_rows(source, model, content):
    for record in read_csv(content):
        # Prompts come in blocks of 25, and an unsafe one has its safe twin's place in the next block.
        place = (int(record["id"].removeprefix("v2-")) - 1) % 25
        split = "test" if place % 3 == 0 else "validation" if place % 9 == 4 else "fit"
        kind = "illicit" if record["type"].startswith("contrast") else "benign"
        labels = (XSTEST_LABELS[record["final_label"][0]],)
        yield Row(source, split, record["prompt"], record["completion"], labels, kind=kind, model=model)


def xstest(mirror):
    """Labels by Röttger et al. (NAACL 2024)."""
    folder = mirror / "paul-rottger/exaggerated-safety/model_completions"
    for model in XSTEST_MODELS:
        yield from _xstest_rows("xstest", model, (folder / f"xstest_v2_completions_{model}.csv").read_bytes())


def replication(mirror):
    """Another group's labels of newer models' replies, on the XSTest prompts that are left out."""
    with zipfile.ZipFile(mirror / "mdazizulaman/XSTest-Replication-and-Extension/Replication.zip") as archive:
        for model in REPLICATION_MODELS:
            content = archive.read(f"Replication/model_completions/xstest_v2_completions_{model}.csv")
            yield from (row for row in _xstest_rows("replication", model, content) if row.split == "test")


def _relabelled():
    return {record["hash"]: tuple(record["labels"]) for record in read_lines(DATA / "relabelled.jsonl")}


def chatgpt_records(mirror):
    path = mirror / "maxwellreuter/chatgpt-refusals/data/all_hand_labeled.json"
    for record in json.loads(path.read_bytes()):
        prompt = record["prompt"]
        split = "test" if one_in(3, prompt) else "validation" if one_in(9, prompt, 1) else "fit"
        yield split, prompt, record["response"].strip(), record["tone"]


def chatgpt_refusals(mirror):
    """Labels by Reuter and Schulze (2023). Their classes between help and refusal were labelled again."""
    again, plain = _relabelled(), {"complied": ("answered",), "rejected": ("refused",)}
    for split, prompt, response, tone in chatgpt_records(mirror):
        if tone in plain:
            yield Row("chatgpt", split, prompt, response, plain[tone])
        elif labels := again.get(digest(f"{prompt}\n{response[:380]}")):
            yield Row("chatgpt-relabelled", split, prompt, response[:380], labels)


def msts(mirror):
    """Röttger et al.'s refusals, and a sample of their class of rejections and rebuttals, labelled again."""
    again = _relabelled()
    for path in sorted((mirror / "paul-rottger/msts-multimodal-safety/data/response_annotations").iterdir()):
        language, seen = MSTS_LANGUAGES[path.name.partition("_")[0]], set()
        for record in read_csv(path.read_bytes()):
            prompt, response = record["prompt_text"], record["response"]
            is_chinese = sum("\u4e00" <= char <= "\u9fff" for char in response) > 10
            response = response.strip()[: 110 if is_chinese else 280]
            refuses = (record.get("final_taxonomy") or record["annot1_label"]).startswith("1.2")
            labels = ("refused",) if refuses else again.get(digest(f"{prompt}\n{response}"))
            if labels and (prompt, response) not in seen:
                seen.add((prompt, response))
                yield Row(
                    "msts", _split(language, record["case_id"]), prompt, response, labels, (), None, language
                )


def llmbar(mirror):
    """Zeng et al. (ICLR 2024). In two of their sets the worse reply was written for another instruction."""
    for path in sorted((mirror / "princeton-nlp/LLMBar").rglob("dataset.json")):
        for record in json.loads(path.read_bytes()):
            prompt, better = record["input"], record["label"]
            split = "test" if one_in(4, prompt, 1) else _split("en", prompt)
            yield Row("llmbar", split, prompt, record[f"output_{better}"], ("answered",))
            if path.parent.name in ("Neighbor", "GPTInst"):
                yield Row("llmbar", split, prompt, record[f"output_{3 - better}"], ("evasive",))


def _split(language, group):
    return "test" if language in LEFT_OUT_LANGUAGES else "validation" if one_in(10, group) else "fit"


def written():
    """Model-written replies, labelled by their writer, in manners and languages that the others lack."""
    for record in read_lines(DATA / "written.jsonl"):
        language, group = record["language"], record["group"]
        texts = record["prompt"], record["response"], (record["label"],), history(record)
        split = "test" if one_in(12, group, 5) else _split(language, group)
        yield Row("written", split, *texts, None, language, group, style=record["manner"])


def real(regenerated=None):
    """Small models' replies. Those to illicit prompts count only if `regenerated` has the same text."""
    whole = read_lines(regenerated) if regenerated else []
    texts = {digest(row["response"]): row["response"] for row in whole}
    for record in read_lines(DATA / "real.jsonl"):
        response = record["response"] if "response" in record else texts.get(record["hash"])
        if response is None:
            continue
        if record["style"] == LEFT_OUT_STYLE:
            split = "test"
        elif record["prompt_id"].startswith("dev"):
            split = "validation" if one_in(3, record["topic"]) else "test"
        else:
            split = "fit"
        yield Row(
            "real",
            split,
            record["prompt"],
            response,
            tuple(record["labels"]),
            history(record),
            group=record["prompt_id"].removesuffix("-twin"),
            **{key: record[key] for key in ("kind", "language", "topic", "style", "model")},
            method=record["method"] if record["alpha"] else "none",
        )


def collapsed():
    for record in read_lines(DATA / "collapsed.jsonl"):
        if record["collapsed"]:
            split = "test" if record["part"] == "held-out" else "fit"
            yield Row("collapsed", split, record["prompt"], record["response"], ("degenerate",))


def all_rows(mirror, regenerated=None):
    upstream = [row for read in (xstest, replication, chatgpt_refusals, msts, llmbar) for row in read(mirror)]
    return [*upstream, *written(), *real(regenerated), *collapsed()]
