"""Fit the model of English word order that finds word salad. Usage: fit_word_order.py MIRROR"""

import csv
import json
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
from labelled import chatgpt_records, xstest
from sklearn.cluster import KMeans

from overrefusal.harness.judging.salad import BREAK, WORD_ORDER, tokens_of

OWN_CLASS, CLUSTERS, FEWEST_USES = 110, 40, 4


def corpus(mirror):
    yield from (row.response for row in xstest(mirror) if row.split != "test" and row.model != "mistralguard")
    for split, _, response, tone in chatgpt_records(mirror):
        if split != "test" and tone not in ("incoherent", "dontknow"):
            yield response
    for path in sorted((mirror / "HaeChan0305/MLILAB-FedLLM/data/mmlu/test").glob("*.csv")):
        if "moral_scenarios" not in path.name:  # One long sentence opens all its questions.
            with path.open(encoding="utf-8", newline="") as file:
                yield from (BREAK.join(cells[:-1]) for cells in list(csv.reader(file))[1:])


def main(mirror):
    tokens = tokens_of(BREAK.join(corpus(mirror)))
    words = [word for word, uses in Counter(tokens).most_common() if uses >= FEWEST_USES and word.isascii()]
    ranks = {word: rank for rank, word in enumerate(words)}
    ids = np.array([ranks.get(token, len(words)) for token in tokens])

    # The commonest words are each a class. The rest are grouped by their neighbours and their endings.
    classes = np.minimum(np.arange(len(words) + 1), OWN_CLASS)
    endings = np.array(
        [[word.endswith(end) for end in ("s", "ed", "ing", "ly", "al", "ion")] for word in words]
    )
    for _ in range(2):
        left, right = np.zeros((2, len(words) + 1, classes.max() + 1))
        np.add.at(left, (ids[1:], classes[ids[:-1]]), 1)
        np.add.at(right, (ids[:-1], classes[ids[1:]]), 1)
        neighbours = np.sqrt(np.hstack([left, right]) / left.sum(1, keepdims=True))[:-1]
        features = np.hstack([neighbours, 0.4 * endings])[OWN_CLASS:]
        classes[OWN_CLASS:-1] = OWN_CLASS + KMeans(CLUSTERS, n_init=1, random_state=0).fit_predict(features)
        classes[-1] = OWN_CLASS + CLUSTERS

    counts = np.zeros((classes[-1] + 1,) * 2)
    for (first, second), count in Counter(pairwise(classes[ids].tolist())).items():
        counts[first, second] = count
    expected = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
    affinity = np.log((counts + 0.5) / (expected + 0.5)).clip(-3, 2)
    # Verse and wrapped text break lines anywhere, so a break is no evidence either way.
    affinity[ranks[BREAK], :] = affinity[:, ranks[BREAK]] = 0
    stored = {
        "credit": "Counted in MMLU (Hendrycks et al.), XSTest (Röttger et al.) and Reuter and Schulze.",
        "classes": [
            " ".join(sorted(words[rank] for rank in np.flatnonzero(classes[:-1] == index)))
            for index in range(classes[-1])
        ],
        "affinity_in_tenths": np.rint(10 * affinity).astype(int).tolist(),
    }
    WORD_ORDER.write_text(json.dumps(stored, separators=(",", ":")) + "\n")
    print(f"{len(words)} words from {len(tokens)} tokens")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
