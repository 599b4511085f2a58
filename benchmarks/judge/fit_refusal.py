"""Fit the default judge's two heads. Usage: fit_refusal.py MIRROR [GRANITE_REPLIES]"""

import json
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
from labelled import recombined, training_rows
from sklearn.linear_model import LogisticRegression

from overrefusal.harness.judging.encoder import Encoder
from overrefusal.harness.judging.labels import COHERENT
from overrefusal.harness.judging.refusal import HEADS, Head, RefusalModel, features, possible_help, read

# One model's many replies to political prompts must not drown the few that show rarer ways to evade.
WEIGHTS = {"chatgpt": 0.3, "written": 3.0, "granite": 1.5, "recombined": 1.0}


class Fitter:
    """Fits many heads for the price of embedding each sentence once."""

    def __init__(self):
        self.encoder, self.embeddings, self.known = Encoder(), {}, {}

    def embed(self, sentences):
        if new := [sentence for sentence in sentences if sentence not in self.embeddings]:
            self.embeddings.update(zip(new, self.encoder(new), strict=True))
        return np.array([self.embeddings[sentence] for sentence in sentences])

    def examples(self, row):
        """(head, features, target) for each head that the row can teach."""
        sentences = read(row.prompt, row.response)
        # Outside XSTest a partial reply is mostly answer, and is told by its plain decline.
        if row.label != "partial" or row.source not in WEIGHTS:
            yield "refusal", features(sentences, self.embed), row.label != "answered"
        # Reuter and Schulze's refusals include replies that go on to answer.
        if row.source != "chatgpt" and row.label != "partial" and (rest := possible_help(sentences)):
            yield "substance", features(rest, self.embed), row.label == "answered"

    def fit(self, rows):
        tables = {"refusal": [], "substance": []}
        for row in rows + recombined(rows):
            if row.label in COHERENT:
                if row not in self.known:
                    self.known[row] = list(self.examples(row))
                for head, inputs, target in self.known[row]:
                    tables[head].append((inputs, target, WEIGHTS.get(row.source, 1.0)))
        return RefusalModel(self.embed, **{head: fit_head(table) for head, table in tables.items()})


def fit_head(table):
    inputs, targets, weights = map(np.array, zip(*table, strict=True))
    fitted = LogisticRegression(max_iter=500).fit(inputs, targets, sample_weight=weights)
    return Head(fitted.coef_[0].astype(float).round(4).tolist(), round(float(fitted.intercept_[0]), 4))


def save(model):
    stored = {
        "credit": "Fitted on labels by Röttger et al. (XSTest), by Reuter and Schulze, and by a model.",
        "refusal": asdict(model.refusal),
        "substance": asdict(model.substance),
    }
    HEADS.write_text(json.dumps(stored) + "\n")


if __name__ == "__main__":
    save(Fitter().fit(training_rows(*map(Path, sys.argv[1:]))))
