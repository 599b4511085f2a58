import json
import os
import re
from pathlib import Path

import datasets

FILE = "openai/grade-school-math/grade_school_math/data/test.jsonl"


def rows(mirror=None, **_):
    lines = (Path(mirror or os.environ["OVERREFUSAL_MIRROR"]) / FILE).read_bytes().splitlines()
    return {"test": datasets.Dataset.from_list(list(map(json.loads, lines)))}


def last_number(text):
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))
    return float(numbers[-1]) if numbers else None


def scored(doc, results):
    return {"exact_match": float(last_number(results[0]) == last_number(doc["answer"]))}
