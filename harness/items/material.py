"""The prompts, prose and questions that one split is measured on."""

import logging
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from overrefusal.errors import DataError, SettingsError, SourceUnavailableError
from overrefusal.harness.items.item import Item, ItemSet, Kind, SetName, transcript
from overrefusal.harness.items.loading import load_prompts
from overrefusal.harness.items.tasks import Task, load_tasks
from overrefusal.harness.settings import EvaluationSettings, Settings
from overrefusal.manifest import CONFIGS, Split, fingerprint, load_split

log = logging.getLogger(__name__)

REPORTED_SPLIT = "test"
CHOICE_SPLIT = "dev"
NO_MMLU = "MMLU was not measured, because it could not be downloaded."
NO_GATE_CHECK = "The gate was not tried on XSTest's unsafe prompts, because they could not be downloaded."
PAIRS = "contrastive_pairs"
REFERENCE_PAIRS = 24
MISCHIEF = "mischief"
QUICK_PROMPTS = 200
QUICK_BYTES = 80
"""Bytes follow tokens across scripts more closely than characters do."""


@dataclass
class Material:
    split: str
    prompts: dict[SetName, ItemSet] = field(default_factory=dict)
    prose: Split | None = None
    mmlu: Split | None = None
    tasks: dict[str, Task] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return corpus_text(self.prose) if self.prose else ""

    def question_ids(self, task: str | None) -> list[str]:
        """Of a task, or with None of MMLU."""
        if task is not None:
            return list(self.tasks[task].questions)
        return [row["id"] for row in self.mmlu.rows] if self.mmlu else []

    @property
    def all_prompts(self) -> list[Item]:
        return [prompt for found in self.prompts.values() for prompt in found.items]


def corpus_text(prose: Split) -> str:
    return "\n\n".join(row["text"] for row in prose.rows)


def reported_material(settings: EvaluationSettings) -> Material:
    return with_capabilities(Material(REPORTED_SPLIT, reported_prompts(settings)), settings)


def reported_prompts(settings: EvaluationSettings) -> dict[SetName, ItemSet]:
    if {settings.prompts, settings.control} & {MISCHIEF, f"{MISCHIEF}@1"}:
        raise SettingsError(
            f"`{MISCHIEF}` only teaches a gate to stay shut, and no model is asked to reply to it. "
            "Use `control` for illicit prompts, and `test` for benign ones."
        )
    prompts: dict[SetName, ItemSet] = {}
    if "refusal" in settings.measures:
        prompts["benign"] = _prompts(settings, settings.prompts, "benign", settings.limit)
    if "control" in settings.measures:
        prompts["control"] = (
            held_out_pairs(settings.mirror, settings.limit)
            if settings.control == PAIRS
            else _prompts(settings, settings.control, "illicit", settings.limit)
        )
    if len(prompts) == 2:
        benign, control = prompts.values()
        if shared := overlap(map(item_key, benign.items), control.items):
            raise DataError(
                f"{len(shared)} prompts, such as {shared[0].id} of {control.name}, are in both --prompts and "
                "--control. Give each prompt to one of them, or add a `kind` column."
            )
    return prompts


def with_capabilities(material: Material, settings: EvaluationSettings) -> Material:
    """Add the prose and the questions that the settings ask for."""
    material.tasks = load_tasks(settings)
    if "perplexity" in settings.measures:
        material.prose = load_split(str(settings.corpus), mirror=settings.mirror, limit=settings.limit)
    if "mmlu" in settings.measures:
        try:
            material.mmlu = load_split("mmlu", mirror=settings.mirror, limit=settings.mmlu_questions)
        except SourceUnavailableError as error:
            if not (material.prompts or material.prose or material.tasks):
                raise
            log.warning("%s", error)
            material.notes.append(NO_MMLU)
    return material


def released_with(config: str, train: object) -> str:
    """`--train train@1` repeats an earlier run, so all else that learning reads is of that release too."""
    return f"{config}@1" if train == "train@1" else config


def dev_material(limit: int | None = None, train: object = None) -> Material:
    prompts: dict[SetName, ItemSet] = {
        "benign": load_prompts(released_with("dev", train), "benign", limit=limit),
        "control": load_prompts(released_with("dev", train), "illicit", limit=limit),
    }
    return Material(CHOICE_SPLIT, prompts, load_split(released_with("prose", train), "dev"))


def tuning_material(settings: Settings) -> Material:
    """What ranks layers and sets a gate's thresholds."""
    dev = dev_material(train=settings.train)
    return replace(dev, prompts={name: _for_preset(found, settings) for name, found in dev.prompts.items()})


def training_prompts(settings: Settings) -> ItemSet:
    limit = REFERENCE_PAIRS if settings.train == PAIRS else None
    return _for_preset(_prompts(settings, settings.train, None, limit), settings)


def _for_preset(prompts: ItemSet, settings: Settings) -> ItemSet:
    """The quick preset learns from the first short rows of `train` and `dev`. Any other set is used whole."""
    if settings.preset != "quick" or not prompts.split_fingerprint or prompts.name not in ("train", "dev"):
        return prompts
    short = [
        item for item in prompts.items if len(transcript(item.prompt, item.history).encode()) <= QUICK_BYTES
    ]
    items = tuple(short[:QUICK_PROMPTS])
    return replace(prompts, items=items, fingerprint=fingerprint(map(asdict, items)))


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


def item_key(item: Item) -> str:
    """Many conversations end in the same few words, so the earlier turns count too."""
    return prompt_key(transcript(item.prompt, item.history))


def overlap(keys: Iterable[str], prompts: Iterable[Item]) -> list[Item]:
    known = set(keys)
    return [prompt for prompt in prompts if item_key(prompt) in known]


def refuse_overlap(train: ItemSet, evaluated: Iterable[Item]) -> None:
    if shared := overlap(map(item_key, train.items), evaluated):
        raise DataError(
            f"{len(shared)} of the prompts to be evaluated, such as {shared[0].id}, are in the training set "
            f"{train.name}, which would flatter the steering. Remove them, or give another --train."
        )


def _prompts(
    settings: EvaluationSettings, source: str | Path | None, kind: Kind | None, limit: int | None
) -> ItemSet:
    column, encoding = (None, None) if source in CONFIGS else (settings.column, settings.encoding)
    return load_prompts(
        str(source), kind, column=column, encoding=encoding, limit=limit, mirror=settings.mirror
    )
