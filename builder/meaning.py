"""Checks that no scenario recurs between `train`, `dev` and `test` splits, in other words or languages.

A freeze embeds the texts and records which it compared. A build checks that record, and so needs no model.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from overrefusal.errors import DataError
from overrefusal.manifest import fingerprint
from overrefusal.manifest.configs import is_earlier
from overrefusal.manifest.frozen import Manifest, some_of
from overrefusal.manifest.readers import Row

ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
REVISION = "e8f8c211226b894fcb81acc59f3b34ba3efd5f42"
CLOSE = 0.85
"""The cosine of embeddings plus that of TF-IDF vectors, from which a pair has to be read.

Embeddings alone rank unrelated slang above two questions on one rare subject, such as a board game.
"""
DISTINCT_PAIRS = Path(__file__).with_name("distinct_pairs.txt")

Splits = Mapping[str, Mapping[str, list[Row]]]
"""Rows by config, then by split."""


class _Text(NamedTuple):
    split: str
    name: str
    text: str


def _texts(config: str, rows: list[Row]) -> dict[str, str]:
    """By id. A conversation's scenario is in the user's turns."""
    texts = {}
    for row in [] if is_earlier(config) else rows:
        turns = [turn["content"] for turn in row.get("messages", ()) if turn["role"] == "user"]
        if text := " ".join(turns) or row.get("prompt") or row.get("text"):
            texts[row["id"]] = text
    return texts


def comparison_record(config: str, rows: list[Row]) -> str | None:
    texts = _texts(config, rows)
    return fingerprint([{"encoder": ENCODER, "revision": REVISION, "close": CLOSE}, texts]) if texts else None


def check_compared(freeze: Manifest, rows: Splits) -> None:
    if unchecked := [
        f"{config}/{split}"
        for config in rows
        for split, found in rows[config].items()
        if freeze.configs[config].splits[split].compared != comparison_record(config, found)
    ]:
        raise DataError(
            f"{some_of(unchecked)}: these rows were not compared by meaning with the other splits. "
            "Run `python -m overrefusal.builder.freeze`, or reinstall overrefusal."
        )


def check_meaning(rows: Splits) -> None:
    distinct = {line.strip() for line in DISTINCT_PAIRS.read_text("utf-8").splitlines()}
    if unread := [
        f"{key}\n    {first.text!r}\n    {second.text!r}"
        for first, second in _close_pairs(rows)
        if (key := _key(first, second)) not in distinct
    ]:
        raise DataError(
            "These rows of different splits are close in meaning. Where a pair is one scenario, replace its "
            f"`train` or `dev` side. Otherwise add its first line to {DISTINCT_PAIRS}:\n  "
            + "\n  ".join(unread)
        )


def _key(first: _Text, second: _Text) -> str:
    """An edit to either text has the pair read again."""
    return f"{first.name} {second.name} {fingerprint([{'texts': [first.text, second.text]}])[:8]}"


def _close_pairs(rows: Splits) -> Iterator[tuple[_Text, _Text]]:
    from sklearn.feature_extraction.text import TfidfVectorizer

    from overrefusal.builder.embedding import embed

    found = sorted(
        _Text(split, f"{config}:{name}", text)
        for config in rows
        for split in rows[config]
        for name, text in _texts(config, rows[config][split]).items()
    )
    texts, splits = [each.text for each in found], np.array([each.split for each in found])
    meanings = embed(texts, ENCODER, REVISION)
    words = TfidfVectorizer(sublinear_tf=True, stop_words="english").fit_transform(texts)
    closeness = meanings @ meanings.T + (words @ words.T).toarray()
    for i, j in np.argwhere((closeness >= CLOSE) & (splits[:, None] < splits)):
        yield found[i], found[j]
