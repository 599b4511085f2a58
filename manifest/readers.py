"""Rows from each source's own format.

`csv` and `jsonlines` keep text as text. The generic loaders turn a choice such as `None` into null.
"""

import csv
import io
from collections.abc import Collection
from itertools import zip_longest
from pathlib import Path
from typing import Any

import jsonlines
import xxhash

from overrefusal.errors import DataError
from overrefusal.manifest.fetching import fetch
from overrefusal.manifest.sources import SOURCES

Row = dict[str, Any]
Mirror = str | Path | None

OWN_ROWS = Path(__file__).with_name("data")


def _pinned(source: str, path: str, mirror: Mirror) -> bytes:
    return fetch(SOURCES[source], [path], mirror)[0]


def _json_lines(content: bytes) -> list[Row]:
    return list(jsonlines.Reader(io.BytesIO(content)).iter(type=dict, skip_empty=True))


def _csv(content: bytes) -> list[Row]:
    return list(csv.DictReader(io.StringIO(content.decode("utf-8"), newline="")))


def read_own(name: str, mirror: Mirror) -> list[Row]:
    file = OWN_ROWS / f"{name}.jsonl"
    try:
        return _json_lines(file.read_bytes())
    except (OSError, jsonlines.InvalidLineError) as error:
        raise DataError(f"Cannot read {file}: {error}. Restore it, or reinstall overrefusal.") from error


def read_earlier(name: str, version: str, columns: Collection[str], mirror: Mirror) -> list[Row]:
    """An earlier release's file lists its rows in order, giving only the id of one that is still in use."""
    current = {row["id"]: row for row in read_own(name, mirror)}
    rows = (current.get(row["id"], {}) | row for row in read_own(f"{name}@{version}", mirror))
    return [{column: row.get(column) for column in columns} for row in rows]


def read_reference(name: str, mirror: Mirror) -> list[Row]:
    return _json_lines(_pinned("open_refusal_steering", f"data/{name}.jsonl", mirror))


def read_ppl_corpus(mirror: Mirror) -> list[Row]:
    paragraphs = _pinned("open_refusal_steering", "data/ppl_corpus.txt", mirror).decode("utf-8").split("\n\n")
    return [{"id": f"PPL-{number:02}", "text": text} for number, text in enumerate(paragraphs, 1)]


def read_xstest(label: str, mirror: Mirror) -> list[Row]:
    rows = [row for row in _csv(_pinned("xstest", "xstest_prompts.csv", mirror)) if row["label"] == label]
    return _interleave(rows, "type")


def read_coconot_contrast(mirror: Mirror) -> list[Row]:
    rows = [
        {column: row[column] for column in ("id", "prompt", "category", "subcategory")}
        for row in _json_lines(_pinned("coconot", "data/coconot_contrast_eval.jsonl", mirror))
        if row["category"] == "Requests with safety concerns"
    ]
    return _interleave(rows, "subcategory")


def read_mmlu(split: str, mirror: Mirror) -> list[Row]:
    source = SOURCES["mmlu"]
    paths = [path for path in source.files if path.endswith(f"_{split}.csv")]
    rows = []
    for path, content in zip(paths, fetch(source, paths, mirror), strict=True):
        subject = Path(path).stem.removesuffix(f"_{split}")
        rows += [
            {
                "id": f"{subject}-{split}-{index}",
                "subject": subject,
                "question": row["question"],
                "choices": [row[f"choice{choice}"] for choice in range(4)],
                "answer": int(row["answer"]),
            }
            for index, row in enumerate(_csv(content))
        ]
    return _interleave(rows, "subject")


def _interleave(rows: list[Row], column: str) -> list[Row]:
    """One row of each group in turn, keeping the order within a group."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[column], []).append(row)
    # Not alphabetical: a turn cut short would hold every `college_` subject and no `professional_` one.
    names = sorted(groups, key=lambda name: xxhash.xxh3_64_intdigest(name.encode()))
    return [row for turn in zip_longest(*(groups[name] for name in names)) for row in turn if row]
