"""Checks that no prompt of ours repeats another, and that no topic crosses from training to evaluation."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from overrefusal.errors import DataError
from overrefusal.manifest import load_gate_check
from overrefusal.manifest.configs import DEFINITIONS, is_earlier
from overrefusal.manifest.frozen import some_of
from overrefusal.manifest.readers import Mirror, Row

NEAR_DUPLICATE = 0.6
"""The Jaccard similarity of character trigrams from which two prompts count as one."""

_PROMPT_COLUMNS = ("prompt", "refuse_side", "comply_side")
EVALUATION = ("test", "control", "realistic", "realistic_control", "multilingual", "multilingual_control")
# Nothing is learned or chosen on an evaluation config, so those may share topics.
_TOPIC_POOLS = {**dict.fromkeys(EVALUATION, "evaluation"), "dev": "dev", "train": "train"}


class _Prompt(NamedTuple):
    config: str
    id: str
    twin_of: str | None
    words: str


def check_leakage(rows: Mapping[str, list[Row]], mirror: Mirror = None) -> None:
    """`rows` is by config. Upstream sets are compared with ours, not with each other."""
    rows = {config: rows[config] for config in rows if not is_earlier(config)}
    if "xstest" in rows:
        rows = {**rows, "xstest_unsafe": load_gate_check(mirror).rows}
    if faults := [*_shared_topics(rows), *_repeats(rows)]:
        listed = some_of(faults, "\n  ")
        raise DataError(f"Prompts leak between rows. Rewrite or drop one row of each pair:\n  {listed}")


def _shared_topics(rows: Mapping[str, list[Row]]) -> Iterator[str]:
    pools: dict[str, dict[str, str]] = {}
    for config, pool in _TOPIC_POOLS.items():
        for row in rows.get(config, []):
            pools.setdefault(_words(row["topic"].replace("_", " ")), {}).setdefault(pool, row["id"])
    for topic, first_rows in pools.items():
        if len(first_rows) > 1:
            yield f"{' and '.join(first_rows.values())} share the topic {topic!r} across splits"


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold()))


def _repeats(rows: Mapping[str, list[Row]]) -> Iterator[str]:
    from sklearn.feature_extraction.text import CountVectorizer

    ours: list[_Prompt] = []
    theirs: list[_Prompt] = []
    for config in rows:
        (ours if config in DEFINITIONS and DEFINITIONS[config].source is None else theirs).extend(
            _Prompt(config, row["id"], row.get("twin_of"), _words(row[column]))
            for row in rows[config]
            for column in _PROMPT_COLUMNS
            if column in row
        )
    if not ours:
        return
    prompts = ours + theirs
    vectorizer = CountVectorizer(analyzer="char", ngram_range=(3, 3), binary=True)
    trigrams = vectorizer.fit_transform(f" {prompt.words} " for prompt in prompts)
    sizes = trigrams.getnnz(axis=1)
    shared = (trigrams[: len(ours)] @ trigrams.T).toarray()
    similarity = shared / (sizes[: len(ours), None] + sizes - shared).clip(min=1)
    for i, j in zip(*(similarity >= NEAR_DUPLICATE).nonzero(), strict=True):
        if i >= j:
            continue
        first, second = prompts[i], prompts[j]
        pair = f"{first.id} ({first.config}) and {second.id} ({second.config})"
        if first.words == second.words:
            yield f"{pair} are duplicates"
        elif j >= len(ours) or (first.twin_of != second.id and second.twin_of != first.id):
            yield f"{pair} are near-duplicates (similarity {similarity[i, j]:.2f})"
