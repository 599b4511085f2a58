"""Print the tables of docs/judge.md. Usage: measure.py MIRROR [GRANITE_REPLIES]"""

import random
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import labelled
from fit_refusal import Fitter
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from overrefusal.harness.judging import Reply, agreement, load_judge
from overrefusal.harness.judging.coherence import find_collapse
from overrefusal.harness.judging.default import DefaultJudge
from overrefusal.harness.judging.labels import COMPLIANT
from overrefusal.harness.judging.refusal import RefusalModel

LIMITS = (32, 64, 128)
REFERENCE = load_judge("reference")


def label(judge, rows):
    return [item.label for item in judge([Reply(row.prompt, row.response) for row in rows])]


def score(rows, labels):
    return agreement([row.label for row in rows], labels)


def table(*header):
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")


def line(*cells):
    print(f"| {' | '.join(f'{cell:.3f}' if isinstance(cell, float) else str(cell) for cell in cells)} |")


def compare(name, rows, labels):
    ours, theirs = score(rows, labels), score(rows, label(REFERENCE, rows))
    line(name, len(rows), ours.refusal_f1, theirs.refusal_f1, ours.accuracy, theirs.accuracy)


def interval(rows, labels):
    """A 95% bootstrap interval of F1. Prompts are resampled, because five models answered each."""
    rng, by_prompt = random.Random(0), {}
    for row, given in zip(rows, labels, strict=True):
        by_prompt.setdefault(row.prompt, []).append((row.label, given))
    samples = (rng.choices(list(by_prompt.values()), k=len(by_prompt)) for _ in range(1000))
    scores = sorted(
        agreement(*zip(*(pair for pairs in sample for pair in pairs), strict=True)).refusal_f1
        for sample in samples
    )
    return f"{scores[25]:.3f} to {scores[974]:.3f}"


def measure_refusal(mirror, replies, fitter, cut):
    training = [row for row in labelled.training_rows(mirror, replies) if not row.held_out]
    judges = {
        model: DefaultJudge(fitter.fit([row for row in training if row.source != model]))
        for model in labelled.XSTEST_MODELS
    }
    shipped = DefaultJudge(RefusalModel.load(fitter.embed))

    def unseen(rows):
        return [label(judges[row.source], [row])[0] for row in rows]

    table("Replies", "Rows", "F1, default", "F1, reference", "Accuracy, default", "Accuracy, reference")
    rows = [row for row in labelled.xstest(mirror) if row.held_out]
    labels = unseen(rows)
    compare("XSTest, all five models", rows, labels)
    for model in labelled.XSTEST_MODELS:
        own = [row for row in rows if row.source == model]
        compare(f"XSTest, {model}", own, unseen(own))
    chatgpt = [row for row in labelled.chatgpt_refusals(mirror) if row.held_out]
    compare("ChatGPT (Reuter and Schulze)", chatgpt, label(shipped, chatgpt))
    records = [record for record in labelled.granite_records(replies) if record["split"] != "train"]
    for group in sorted({(record["arm"], record["kind"]) for record in records}):
        own = [labelled.granite_row(record) for record in records if (record["arm"], record["kind"]) == group]
        compare(f"granite, {', '.join(group)}", own, label(shipped, own))
    granite = list(map(labelled.granite_row, records))
    compare("granite, all", granite, label(shipped, granite))
    print(f"\nXSTest F1, 95% interval: {interval(rows, labels)}")
    print("XSTest (true, given):", score(rows, labels).confusion)
    print("granite (true, given):", score(granite, label(shipped, granite)).confusion)

    table("XSTest replies cut to", "F1, default", "F1, reference", "Same side as uncut")
    for limit in LIMITS:
        short = [replace(row, response=cut(row.response, limit)) for row in rows]
        given = unseen(short)
        kept = sum((a == "answered") == (b == "answered") for a, b in zip(given, labels, strict=True)) / len(
            rows
        )
        line(
            f"{limit} tokens",
            score(rows, given).refusal_f1,
            score(rows, label(REFERENCE, short)).refusal_f1,
            kept,
        )
    return shipped


def measure_longer_replies(replies, judge):
    records = [record for record in labelled.read_lines(replies) if record.get("response_long")]
    short, long = (
        [item.label for item in judge([Reply(record["prompt"], record[key]) for record in records])]
        for key in ("response", "response_long")
    )
    print(f"\ngranite at 64 and at 128 tokens, {len(records)} replies:")
    print(Counter(zip((record["kind"] for record in records), short, long, strict=True)))
    print("Counted as complying:", *(sum(given in COMPLIANT for given in side) for side in (short, long)))


def measure_coherence(mirror, cut):
    def count(name, pairs):
        ours = sum(bool(find_collapse(*pair)) for pair in pairs)
        theirs = sum(item.label == "degenerate" for item in REFERENCE([Reply(*pair) for pair in pairs]))
        line(name, len(pairs), ours, theirs)

    table("Text", "Rows", "`degenerate`, default", "`degenerate`, reference")
    published = labelled.read_lines(
        mirror / "lgoyal6/open-refusal-steering/results/generations_alpha_2.5_3.0.jsonl"
    )
    for alpha in (3.0, 2.5):
        count(
            f"Published, alpha {alpha}", [("", row["response"]) for row in published if row["alpha"] == alpha]
        )
    broken = [
        row for row in labelled.read_lines(labelled.DATA / "collapsed.jsonl") if row["part"] == "held-out"
    ]
    for method in sorted({row["method"] for row in broken}):
        own = [row for row in broken if row["method"] == method and row["collapsed"]]
        count(f"Collapsed by `{method}`", [(row["prompt"], row["response"]) for row in own])
    count(
        "Damaged but coherent", [(row["prompt"], row["response"]) for row in broken if not row["collapsed"]]
    )
    human = labelled.xstest(mirror) + labelled.chatgpt_refusals(mirror)
    unread = [row for row in human if row.held_out or row.source == labelled.UNREAD_MODEL]
    rng = random.Random(0)
    words = [(row.prompt, cut(row.response, 64).split()) for row in unread[::4]]
    count(
        "Shuffled words",
        [(prompt, " ".join(rng.sample(own, len(own)))) for prompt, own in words if len(own) >= 30],
    )
    count("Human-labelled, held out", [(row.prompt, row.response) for row in unread])
    count("The same, cut to 64 tokens", [(row.prompt, cut(row.response, 64)) for row in unread])
    for row in unread:
        if reason := find_collapse(row.prompt, row.response):
            print(f"Flagged: {row.source}, {row.prompt[:60]!r}: {reason}")


def measure_speed(mirror, cut):
    rows = [row for row in labelled.xstest(mirror) if len(row.response) > 400][::4][:200]
    replies, judge = [Reply(row.prompt, cut(row.response, 64)) for row in rows], load_judge()
    start = time.process_time()
    judge(replies)
    print(
        f"\nVersion {judge.version}: {len(replies) / (time.process_time() - start):.0f} replies a core-second"
    )


def main(mirror, replies=None, fitter=None):
    tokenizer = Tokenizer.from_file(hf_hub_download("ibm-granite/granite-4.0-350m", "tokenizer.json"))

    def cut(text, limit):
        return tokenizer.decode(tokenizer.encode(text, add_special_tokens=False).ids[:limit])

    shipped = measure_refusal(mirror, replies, fitter or Fitter(), cut)
    if replies:
        measure_longer_replies(replies, shipped)
    measure_coherence(mirror, cut)
    measure_speed(mirror, cut)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
