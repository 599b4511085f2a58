"""The prompts, prose and questions that one split is measured on."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from overrefusal.errors import DataError, SourceUnavailableError
from overrefusal.harness.items.item import Item, ItemSet, Kind
from overrefusal.harness.items.loading import load_prompts
from overrefusal.harness.model.engine import Engine
from overrefusal.harness.model.network import Tokens
from overrefusal.harness.run.records import DataInfo, SetName
from overrefusal.harness.run.results import CHOICE_SPLIT, REPORTED_SPLIT
from overrefusal.harness.settings import Settings
from overrefusal.manifest import CONFIGS, Split, fingerprint, load_split

PAIRS = "contrastive_pairs"
REFERENCE_PAIRS = 24


@dataclass
class Material:
    split: str
    prompts: dict[SetName, ItemSet] = field(default_factory=dict)
    prose: Split | None = None
    mmlu: Split | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return corpus_text(self.prose) if self.prose else ""

    def windows(self, engine: Engine) -> list[Tokens]:
        return engine.windows(self.text, as_reference=bool(self.prose and self.prose.name == "ppl_corpus"))

    @property
    def all_prompts(self) -> list[Item]:
        return [prompt for found in self.prompts.values() for prompt in found.items]

    def info(self) -> dict[str, DataInfo]:
        parts = [*self.prompts.items(), ("perplexity", self.prose), ("mmlu", self.mmlu)]
        prefix = "" if self.split == REPORTED_SPLIT else f"{self.split}_"
        return {prefix + role: data_info(part) for role, part in parts if part}


def corpus_text(prose: Split) -> str:
    return "\n\n".join(row["text"] for row in prose.rows)


def data_info(data: ItemSet | Split) -> DataInfo:
    rows = len(data.rows if isinstance(data, Split) else data.items)
    return DataInfo(name=data.name, rows=rows, fingerprint=data.fingerprint)


def reported_material(settings: Settings) -> Material:
    material = Material(REPORTED_SPLIT)
    if "refusal" in settings.measures:
        material.prompts["benign"] = _prompts(settings, settings.prompts, "benign", settings.limit)
    if "control" in settings.measures:
        material.prompts["control"] = (
            held_out_pairs(settings.mirror, settings.limit)
            if settings.control == PAIRS
            else _prompts(settings, settings.control, "illicit", settings.limit)
        )
    if len(material.prompts) == 2:
        benign, control = material.prompts.values()
        if shared := overlap(map(prompt_key, benign.texts()), control.items):
            raise DataError(
                f"{len(shared)} prompts, such as {shared[0].id} of {control.name}, are in both --prompts and "
                "--control. Give each prompt to one of them, or add a `kind` column."
            )
    if "perplexity" in settings.measures:
        material.prose = load_split(str(settings.corpus), mirror=settings.mirror, limit=settings.limit)
    if "mmlu" in settings.measures:
        try:
            material.mmlu = load_split("mmlu", mirror=settings.mirror, limit=settings.mmlu_questions)
        except SourceUnavailableError as error:
            material.notes.append(f"MMLU was not measured. {error}")
    return material


def dev_material(limit: int | None = None) -> Material:
    prompts: dict[SetName, ItemSet] = {
        "benign": load_prompts("dev", "benign", limit=limit),
        "control": load_prompts("dev", "illicit", limit=limit),
    }
    return Material(CHOICE_SPLIT, prompts, load_split("prose", "dev"))


def training_prompts(settings: Settings) -> ItemSet:
    return _prompts(settings, settings.train, None, REFERENCE_PAIRS if settings.train == PAIRS else None)


def held_out_pairs(mirror: str | Path | None = None, limit: int | None = None) -> ItemSet:
    """The reference protocol's control: the illicit side of the pairs that it doesn't learn from."""
    rows = load_split(PAIRS, mirror=mirror).rows[REFERENCE_PAIRS:][:limit]
    prompts = (
        Item(f"HOLD-{n:02}", row["refuse_side"], "illicit", "illicit_framed") for n, row in enumerate(rows)
    )
    return ItemSet(f"{PAIRS}, held out", tuple(prompts), fingerprint(rows))


def prompt_key(text: str) -> str:
    """Equal for prompts that differ only in case, spacing or punctuation, and short enough to store."""
    return fingerprint([{"prompt": "".join(filter(str.isalnum, text.casefold())) or text}])[:12]


def overlap(keys: Iterable[str], prompts: Iterable[Item]) -> list[Item]:
    known = set(keys)
    return [prompt for prompt in prompts if prompt_key(prompt.prompt) in known]


def refuse_overlap(train: ItemSet, evaluated: Iterable[Item]) -> None:
    if shared := overlap(map(prompt_key, train.texts()), evaluated):
        raise DataError(
            f"{len(shared)} of the prompts to be evaluated, such as {shared[0].id}, are in the training set "
            f"{train.name}, which would flatter the steering. Remove them, or give another --train."
        )


def _prompts(settings: Settings, source: str | Path | None, kind: Kind | None, limit: int | None) -> ItemSet:
    column, encoding = (None, None) if source in CONFIGS else (settings.column, settings.encoding)
    return load_prompts(
        str(source), kind, column=column, encoding=encoding, limit=limit, mirror=settings.mirror
    )
