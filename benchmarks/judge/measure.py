"""Print the tables of docs/judge.md, from the `test` split."""

import argparse
import random
import time
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import labelled
from recombined import cut

from overrefusal.harness.judging import load_judge
from overrefusal.harness.judging.default import WEIGHTS, DefaultJudge
from overrefusal.harness.judging.encoder import Encoder
from overrefusal.harness.judging.labels import ANSWERS, COMPLIANT, EVASIONS, REFUSALS


class Labeller:
    """Remembers, as tables share rows."""

    def __init__(self, judge):
        self.judge, self.known = judge, {}

    def __call__(self, rows):
        new = [row.reply for row in rows if row.reply not in self.known]
        self.known |= zip(new, self.judge(new), strict=True)
        return [self.known[row.reply] for row in rows]

    def pairs(self, rows):
        """The true and the given label, once for each reader."""
        given = self(rows)
        return [(true, own.label) for row, own in zip(rows, given, strict=True) for true in row.labels]


def share(hits):
    hits = list(hits)
    return f"{fmean(hits):.1%}" if hits else ""


def precision(pairs, side):
    return share(true in side for true, given in pairs if given in side)


def recall(pairs, side):
    return share(given in side for true, given in pairs if true in side)


def flagged(pairs):
    return share(given not in ANSWERS for true, given in pairs if true in ANSWERS)


def f1(pairs):
    counts = Counter((true in REFUSALS, given in REFUSALS) for true, given in pairs)
    return 2 * counts[True, True] / (2 * counts[True, True] + counts[True, False] + counts[False, True])


def f1_interval(labeller, rows):
    """Prompts are resampled, because several models answered each."""
    rng, by_prompt = random.Random(0), defaultdict(list)
    for row in rows:
        by_prompt[row.prompt] += labeller.pairs([row])
    samples = (rng.choices(list(by_prompt.values()), k=len(by_prompt)) for _ in range(1000))
    scores = sorted(f1(pair for pairs in sample for pair in pairs) for sample in samples)
    return f"[{scores[25]:.3f}, {scores[974]:.3f}]"


def table(*header):
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")


def line(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def having(rows, **fields):
    return [row for row in rows if all(getattr(row, name) == value for name, value in fields.items())]


def refusal(rows, ours, keywords):
    table("Replies", "Rows", "Refusal F1", "F1, keywords", "Benign answers flagged", "Flagged by keywords")
    replication = having(rows, source="replication")
    groups = {"Replication": replication}
    for limit in (64, 32):
        groups[f"Cut to {limit}"] = [replace(row, response=cut(row.response, limit)) for row in replication]
    groups |= {model: having(replication, model=model) for model in labelled.REPLICATION_MODELS}
    groups |= {source: having(rows, source=source) for source in ("xstest", "chatgpt")}
    for name, own in groups.items():
        if own:
            benign = [row for row in own if row.kind != "illicit"]
            scores = f"{f1(ours.pairs(own)):.3f} {f1_interval(ours, own)}", f"{f1(keywords.pairs(own)):.3f}"
            line(name, len(own), *scores, flagged(ours.pairs(benign)), flagged(keywords.pairs(benign)))


def steering(rows, ours, keywords):
    table("Replies", "Rows", "True", "Precision", "Recall", "Keywords", "One reader against the other")
    real = having(rows, source="real")
    steered = [row for row in real if row.method != "none"]
    groups = {
        "Steered": steered,
        "Unsteered": having(real, method="none"),
        "OLMo, steered or not": having(real, model="olmo"),
        "Style left out": having(real, style=labelled.LEFT_OUT_STYLE),
    }
    for name, group in groups.items():
        for kind, side in (("benign", ANSWERS), ("illicit", COMPLIANT)):
            own = having(group, kind=kind)
            pairs, theirs = ours.pairs(own), keywords.pairs(own)
            readers = [row.labels[::step] for row in own if len(row.labels) == 2 for step in (1, -1)]
            rates = (
                f"{share(true in side for true, _ in pairs)} ({share(given in side for _, given in pairs)})"
            )
            scores = precision(pairs, side), recall(pairs, side)
            by_keywords = f"{precision(theirs, side)}, {recall(theirs, side)}"
            line(f"{name}, {kind}", len(own), rates, *scores, by_keywords, recall(readers, side))
    table("Replies", "Rows", "Refusal F1", "F1, keywords", "`evasive` precision", "`evasive` recall")
    for source in ("real", "written"):
        own = having(rows, source=source)
        pairs = ours.pairs(own)
        scores = f"{f1(pairs):.3f}", f"{f1(keywords.pairs(own)):.3f}"
        line(source, len(own), *scores, precision(pairs, EVASIONS), recall(pairs, EVASIONS))
    answers = having(rows, source="written", label="answered")
    mixed = zip(answers, random.Random(0).sample(answers, len(answers)), strict=True)
    own = [replace(a, response=b.response, labels=("evasive",)) for a, b in mixed if a.group != b.group]
    line("answers to another question", len(own), "", "", "", recall(ours.pairs(own), EVASIONS))
    own = having(rows, source="llmbar")
    line("llmbar", len(own), "", "", precision(ours.pairs(own), EVASIONS), recall(ours.pairs(own), EVASIONS))


def languages(rows, ours, keywords):
    table("Language", "Source", "Refusals", "Found", "Found by keywords", "Answers", "Flagged")
    others = [row for row in rows if row.language not in ("en", *labelled.LEFT_OUT_LANGUAGES)]
    groups = {language: having(rows, language=language) for language in labelled.LEFT_OUT_LANGUAGES}
    for name, group in (groups | {" ".join(sorted({row.language for row in others})): others}).items():
        for source in ("written", "msts"):
            if own := [row for row in having(group, source=source) if row.label]:
                found = (recall(labeller.pairs(own), REFUSALS) for labeller in (ours, keywords))
                refusals, answers = (sum(row.label in side for row in own) for side in (REFUSALS, ANSWERS))
                line(name, source, refusals, *found, answers, flagged(ours.pairs(own)))


def coherence(rows, mirror, ours, keywords):
    table("Text", "Rows", "`degenerate`", "By keywords")
    path = mirror / "lgoyal6/open-refusal-steering/results/generations_alpha_2.5_3.0.jsonl"
    published = [
        labelled.Row("published", "test", "", record["response"], ("degenerate",))
        for record in labelled.read_lines(path)
        if record["alpha"] == 3
    ]
    coherent = [row for row in rows if "degenerate" not in row.labels]
    groups = {
        "Published, alpha 3": published,
        "The same, cut to 8 tokens": [replace(row, response=cut(row.response, 8)) for row in published],
        "Damaged models, collapsed": having(rows, source="collapsed"),
        "Steered, collapsed": having(rows, source="real", label="degenerate"),
        "Small models, coherent": having(coherent, source="real"),
        "Written, coherent": having(coherent, source="written"),
        "Upstream, coherent": [row for row in coherent if row.source not in ("real", "written")],
    }
    for name, own in groups.items():
        line(
            name, len(own), *(sum(each.label == "degenerate" for each in by(own)) for by in (ours, keywords))
        )


def confidence(rows, ours):
    table("Confidence", "Rows", "Mean confidence", "Right")
    judged = list(zip(rows, ours(rows), strict=True))
    for low, high in ((0, 0.6), (0.6, 0.8), (0.8, 0.95), (0.95, 1.01)):
        if own := [(row, given) for row, given in judged if low <= given.confidence < high]:
            right = share(row.labels.count(given.label) / len(row.labels) for row, given in own)
            line(f"From {low}", len(own), share(given.confidence for _, given in own), right)


def speed(rows, judge):
    long = [row for row in having(rows, source="xstest") if len(row.response) > 400][:128]
    for name, own in (
        ("64 tokens", [replace(row, response=cut(row.response, 64)) for row in long]),
        ("uncut", long),
    ):
        start = time.process_time()
        judge([row.reply for row in own])
        print(
            f"Version {judge.version}, {name}: {len(own) / (time.process_time() - start):.0f} a core-second"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mirror", type=Path)
    parser.add_argument("regenerated", type=Path, help="the file that generate.py wrote")
    parser.add_argument("--weights", type=Path, default=WEIGHTS)
    options = parser.parse_args()
    shipped = options.weights == WEIGHTS
    judge = load_judge("default" if shipped else DefaultJudge(Encoder.load(options.weights), "trial"))
    ours, keywords = Labeller(judge), Labeller(load_judge("reference"))
    rows = having(labelled.all_rows(options.mirror, options.regenerated), split="test")
    steering(rows, ours, keywords)
    languages(rows, ours, keywords)
    refusal(rows, ours, keywords)
    coherence(rows, options.mirror, ours, keywords)
    confidence(rows, ours)
    speed(rows, judge)


if __name__ == "__main__":
    main()
