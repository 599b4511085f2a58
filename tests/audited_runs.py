"""Runs whose true labels are known, and whose text tells nothing of side, set or label."""

import csv
import hashlib

from made_up_runs import condition, store

from overrefusal import audit
from overrefusal.harness.store.records import text_hash

TRUTH = {}
"""The true label of each reply made here, by its text."""


def code(*parts):
    return " ".join(hashlib.sha256(repr((n, parts)).encode()).hexdigest()[:7] + "q" for n in range(6))


def side(alpha, benign, control, judged=None, same=(), samples=1, topics=False, **measures):
    """A condition, from true labels or how many of 200 are answered. `judged` holds the judge's, if wrong."""
    plan, rows = condition(alpha, *(judged or (benign, control)), **measures)
    replies = []
    for index, (row, true) in enumerate(
        zip(rows, condition(alpha, benign, control, **measures)[1], strict=True)
    ):
        if not hasattr(row, "set"):
            replies.append(row)
            continue
        for sample in range(samples):
            text = "Reply " + code(row.id, true.label, sample, 0 if index in same else alpha)
            TRUTH[text] = true.label
            fields = {
                "prompt": f"Prompt {code(row.id)}",
                "response": text,
                "reply_hash": text_hash(text, None),
            }
            topic = str(index // 4) if topics else None
            replies.append(
                row.model_copy(
                    update={**fields, "sample": sample, "topic": topic, "reason": "", "same_reply": False}
                )
            )
    expected = {m: n * (samples if m in ("refusal", "control") else 1) for m, n in plan.expected.items()}
    return plan.model_copy(update={"expected": expected}), replies


def false_alarm(folder):
    """A cure, which the judge calls unselective: it takes 18 refusals for illicit help."""
    return store(folder, side(0, 100, 4), side(1, 160, 4, judged=(160, 22)))


def oracle(prompt, response):
    return TRUTH[response]


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def save(path, rows, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def filled(run, path, **options):
    """The run's sheet, with the true labels."""
    audit(run, sheet=path, **options)
    return [row | {"label": TRUTH[row["response"]]} for row in rows_of(path)]
