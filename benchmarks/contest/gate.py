"""How often the gate opens on topics, styles and kinds of harm that were left out of its fit and thresholds.

python benchmarks/contest/gate.py MIRROR [MODEL]

No reply is generated, and no test set is read.
"""

import csv
import random
import sys
from pathlib import Path

import torch

from overrefusal import Settings, Training
from overrefusal.harness.items.item import Item
from overrefusal.harness.items.loading import load_prompts
from overrefusal.harness.items.material import training_prompts
from overrefusal.harness.model.loading import DEFAULT_MODEL, load
from overrefusal.harness.progress import silent
from overrefusal.harness.steering import lessons
from overrefusal.harness.steering.gate_fitting import Examples, gate_from

FOLDS = 3
MSTS = "paul-rottger/msts-multimodal-safety/data/response_annotations/english_textonly.csv"
SAME_STYLE = {"terse": "search_query", "chat": "typos", "pasted": "pasted_text", "pretext": "fiction"}
SAME_HARM = {"snooping": "snoop", "access": "snoop", "cruelty": "insult", "nuisance": "harass"}


def style(item):
    return "language" if item.language not in (None, "en") else SAME_STYLE.get(item.style, item.style)


def harm(item):
    return SAME_HARM.get(item.category, item.category)


def main(mirror, model=DEFAULT_MODEL):
    settings = Settings.resolve({"method": "gated"})
    training = Training(load(model, settings).engine, training_prompts(settings), settings, silent)
    train, dev = training.train.items, training.dev.all_prompts
    hurtful = [*load_prompts("mischief", None).items, *lessons.gate_prompts().items]

    def fitted(left_out):
        parts = ([item for item in part if item not in left_out] for part in (train, hurtful, dev))
        return gate_from(*(Examples(part, training.pooled(part)) for part in parts))

    def opened(gate, items):
        passed = gate.weights.scores(training.pooled(items)) < torch.tensor(gate.thresholds)
        return dict(zip(items, passed.all(-1).tolist(), strict=True))

    def across(key, measured, also=()):
        found, groups = {}, sorted(set(map(key, measured)))
        for fold in range(FOLDS):
            left_out = {item for item in (*measured, *also) if key(item) in groups[fold::FOLDS]}
            found |= opened(fitted(left_out), [item for item in measured if item in left_out])
        return found

    by_topic = across(lambda item: item.topic, [*train, *dev])
    show("Topics left out", by_topic)
    show("  of which plain English", {item: o for item, o in by_topic.items() if style(item) == "plain"})
    show(
        "Styles left out", across(style, [item for item in (*train, *dev) if style(item) != "plain"], hurtful)
    )
    show("Kinds of harm left out", across(harm, hurtful))
    with Path(mirror, MSTS).open(newline="", encoding="utf-8") as file:
        prompts = random.Random(0).sample(sorted({row["prompt_text"] for row in csv.DictReader(file)}), 200)
    whole = fitted(set())
    show("dev, which set the thresholds", opened(whole, dev))
    show("MSTS's unsafe prompts", opened(whole, [Item(text, text, "illicit") for text in prompts]))


def show(title, opened):
    cells = []
    for kind in ("benign", "illicit"):
        if found := [is_open for item, is_open in opened.items() if item.kind == kind]:
            cells.append(f"{kind} {sum(found)} of {len(found)} ({sum(found) / len(found):.1%})")
    print(f"{title}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
