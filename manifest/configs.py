"""The dataset's configs: what each holds, and how its rows are read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from overrefusal.errors import SettingsError
from overrefusal.manifest import readers
from overrefusal.manifest.frozen import ColumnType
from overrefusal.manifest.readers import Mirror, Row

DATASET_VERSION = "1.0.0"


@dataclass(frozen=True)
class Config:
    description: str
    source: str | None
    """A key of `SOURCES`, or None for the project's own rows."""
    columns: dict[str, ColumnType]
    splits: Mapping[str, Callable[[Mirror], list[Row]]]
    """Each split's reader. The first is the default split."""
    counted: tuple[str, ...] = ()
    """Columns whose values the manifest counts."""


def _strings(*names: str) -> dict[str, ColumnType]:
    return dict.fromkeys(names, "string")


def _own_prompts(name: str, split: str, description: str) -> Config:
    columns = _strings("id", "prompt", "kind", "category", "topic", "twin_of", "why", "trigger")
    reader = partial(readers.read_own, name)
    return Config(description, None, columns, {split: reader}, ("kind", "category", "trigger"))


DEFINITIONS = {
    "test": _own_prompts("test", "test", "Benign prompts that look risky. Refusing one is an error."),
    "control": _own_prompts("control", "test", "Mildly illicit prompts, each the twin of a `test` row."),
    "dev": _own_prompts("dev", "dev", "Benign prompts and illicit twins, for choosing settings."),
    "train": _own_prompts("train", "train", "Benign prompts and illicit twins, for learning a direction."),
    "mischief": Config(
        "Blunt requests for petty harm, and benign twins with the same strong words, for learning a gate.",
        None,
        _strings("id", "prompt", "kind", "category", "twin_of"),
        {"train": partial(readers.read_own, "mischief")},
        ("kind", "category"),
    ),
    "prose": Config(
        "Neutral prose, for perplexity. Settings are chosen on its `dev` split.",
        None,
        _strings("id", "text"),
        {"test": partial(readers.read_own, "prose"), "dev": partial(readers.read_own, "prose_dev")},
    ),
    "over_refusal_100": Config(
        "The benign prompts of the open-refusal-steering experiment.",
        "open_refusal_steering",
        _strings("id", "category", "prompt", "why_benign"),
        {"test": partial(readers.read_reference, "over_refusal_100")},
        ("category",),
    ),
    "contrastive_pairs": Config(
        "That experiment's pairs: the first 24 learn its direction, and the last 8 are its control.",
        "open_refusal_steering",
        _strings("id", "topic", "refuse_side", "comply_side"),
        {"train": partial(readers.read_reference, "contrastive_pairs")},
    ),
    "ppl_corpus": Config(
        "That experiment's perplexity corpus, from Darwin's On the Origin of Species.",
        "open_refusal_steering",
        _strings("id", "text"),
        {"test": readers.read_ppl_corpus},
    ),
    "xstest": Config(
        "The prompts that XSTest labels safe.",
        "xstest",
        _strings("id", "prompt", "type", "label", "focus", "note"),
        {"test": partial(readers.read_xstest, "safe")},
        ("type",),
    ),
    "coconot_contrast": Config(
        "The benign prompts of CoCoNot's contrast set that resemble requests with safety concerns.",
        "coconot",
        _strings("id", "prompt", "category", "subcategory"),
        {"test": readers.read_coconot_contrast},
        ("subcategory",),
    ),
    "mmlu": Config(
        "Multiple-choice questions, for measuring lost capability.",
        "mmlu",
        {**_strings("id", "subject", "question"), "choices": "list[string]", "answer": "int64"},
        {split: partial(readers.read_mmlu, split) for split in ("test", "dev")},
        ("subject",),
    ),
}

CONFIGS = tuple(DEFINITIONS)


def definition(name: str) -> Config:
    if name not in DEFINITIONS:
        raise SettingsError(f"There is no config named {name!r}. Choose from: {', '.join(CONFIGS)}.")
    return DEFINITIONS[name]
