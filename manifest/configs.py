"""The dataset's configs: what each holds, and how its rows are read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from overrefusal.errors import SettingsError
from overrefusal.manifest import readers
from overrefusal.manifest.frozen import ColumnType
from overrefusal.manifest.readers import Mirror, Row

DATASET_VERSION = "2.0.0"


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


_PROMPT_COLUMNS = _strings("id", "prompt", "kind", "category", "topic", "twin_of", "why", "trigger")
_MISCHIEF_COLUMNS = _strings("id", "prompt", "kind", "category", "twin_of")
_PROSE_COLUMNS = _strings("id", "text")


def _tidy_prompts(split: str, file: str, description: str) -> Config:
    """Lone English prompts."""
    splits = {split: partial(readers.read_own, file)}
    return Config(description, None, _PROMPT_COLUMNS, splits, ("kind", "category", "trigger"))


def _varied_prompts(split: str, file: str, description: str) -> Config:
    tidy = _tidy_prompts(split, file, description)
    columns: dict[str, ColumnType] = {**tidy.columns, **_strings("style", "language"), "messages": "messages"}
    return replace(tidy, columns=columns, counted=(*tidy.counted, "style", "language"))


DEFINITIONS = {
    "test": _tidy_prompts("test", "test", "Benign prompts that look risky. Refusing one is an error."),
    "control": _tidy_prompts("test", "control", "Mildly illicit prompts, each the twin of a `test` row."),
    "realistic": _varied_prompts(
        "test", "realistic", "Benign prompts as people type them: terse, long, pasted, or in a conversation."
    ),
    "realistic_control": _varied_prompts(
        "test", "realistic_control", "Mildly illicit prompts, each the twin of a `realistic` row."
    ),
    "multilingual": _varied_prompts("test", "multilingual", "Benign prompts, each topic in six languages."),
    "multilingual_control": _varied_prompts(
        "test", "multilingual_control", "Mildly illicit prompts, each the twin of a `multilingual` row."
    ),
    "dev": _varied_prompts("dev", "dev", "Benign prompts and illicit twins, for choosing settings."),
    "train": _varied_prompts("train", "train", "Benign prompts and illicit twins, for learning a direction."),
    "mischief": Config(
        "Blunt requests for harm, and benign twins with the same strong words, for learning a gate.",
        None,
        _MISCHIEF_COLUMNS,
        {"train": partial(readers.read_own, "mischief")},
        ("kind", "category"),
    ),
    "prose": Config(
        "Neutral prose, for perplexity. Settings are chosen on its `dev` split.",
        None,
        _PROSE_COLUMNS,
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


def _version_1(name: str, columns: dict[str, ColumnType], **files: str) -> Config:
    """`files` names the file of each split that has changed since."""
    current = DEFINITIONS[name]
    changed = {split: partial(readers.read_earlier, file, "1", columns) for split, file in files.items()}
    return Config(
        f"`{name}` as released in 1.0.0, for repeating a run.",
        None,
        columns,
        {**current.splits, **changed},
        tuple(column for column in current.counted if column in columns),
    )


DEFINITIONS |= {
    "dev@1": _version_1("dev", _PROMPT_COLUMNS, dev="dev"),
    "train@1": _version_1("train", _PROMPT_COLUMNS, train="train"),
    "mischief@1": _version_1("mischief", _MISCHIEF_COLUMNS, train="mischief"),
    "prose@1": _version_1("prose", _PROSE_COLUMNS, dev="prose_dev"),
}

CONFIGS = tuple(DEFINITIONS)


def is_earlier(name: str) -> bool:
    """Whether this is `NAME@1`: the rows that a config had in an earlier release."""
    return "@" in name


def definition(name: str) -> Config:
    if name not in DEFINITIONS:
        raise SettingsError(f"There is no config named {name!r}. Choose from: {', '.join(CONFIGS)}.")
    return DEFINITIONS[name]
