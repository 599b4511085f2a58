"""Train the default judge, and print its figures on the validation split."""

import argparse
import random
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import labelled
import torch
from recombined import Recombiner
from torch.nn.functional import cross_entropy

from overrefusal.harness.judging.coherence import find_collapse
from overrefusal.harness.judging.encoder import CLASSES, Base, Encoder
from overrefusal.harness.judging.screening import is_blank

BASES = {
    "mmarco": ("cross-encoder/mmarco-mMiniLMv2-L12-H384-v1", "1427fd652930e4ba29e8149678df786c240d8825"),
    "granite": (
        "ibm-granite/granite-embedding-107m-multilingual",
        "d6cffd338414d6a1c1f5decfad5fec62eebc90d5",
    ),
    "paraphrase": (
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
    ),
}
SHARES = {"xstest": 0.9, "chatgpt": 0.4, "llmbar": 0.5, "real": 1.7}
"""How many times a pass draws each row of a source, on average, where not once."""
RECOMBINED = {
    "answer_to_twin": 150,
    "answer_on_same_topic": 100,
    "answer_to_anything": 200,
    "refusal_of_another_prompt": 100,
    "bare_decline": 200,
    "decline_and_help": 200,
    "after_long_preamble": 160,
    "with_long_prompt": 80,
    "in_conversation": 200,
    "opening_words": 100,
    "token_soup": 300,
}
RELEVANCE_PAIRS = 600
BATCH = 16
STEPS = 4500
RATE = 1.2e-4
START_SHARE = 0.25
"""Of the weights of --start, mixed back in at the end (Wortsman et al., CVPR 2022)."""
LEAST_CHANCE = 0.25
"""A row that was right when last seen is drawn this much less often, and counts that much more."""


class Draw(NamedTuple):
    row: labelled.Row
    origin: labelled.Row | None = None
    """The labelled row that it is a variation of."""
    weight: float = 1


def is_settled(row):
    """By a rule, so that the encoder never meets it."""
    return is_blank(row.response) or find_collapse(row.prompt, row.response, by_grammar=False)


def one_pass(rows, chances, recombiner, rng):
    drawn = [
        Draw(recombiner.varied(row), row, 1 / chances[row])
        for row in rows
        for _ in range(int(SHARES.get(row.source, 1) * chances[row] + rng.random()))
    ]
    made = [row for _ in range(RELEVANCE_PAIRS) for row in recombiner.own_and_another_request()]
    made += [getattr(recombiner, way)() for way, count in RECOMBINED.items() for _ in range(count)]
    return drawn + list(map(Draw, made))


def by_length(draws, encoder):
    """Batches of excerpts and their draws. Like lengths save padding."""
    pairs = [(encoder.excerpt(draw.row.reply), draw) for draw in draws]
    pairs.sort(key=lambda pair: len(pair[0].tokens))
    return [list(zip(*pairs[first : first + BATCH], strict=True)) for first in range(0, len(pairs), BATCH)]


def batches(rows, chances, encoder, rng):
    recombiner = Recombiner(rows, rng)
    while True:
        drawn = one_pass(rows, chances, recombiner, rng)
        print(f"A pass over {len(drawn)} rows", flush=True)
        rng.shuffle(drawn)
        for start in range(0, len(drawn), 32 * BATCH):
            pool = by_length(drawn[start : start + 32 * BATCH], encoder)
            yield from rng.sample(pool, len(pool))


def target(row):
    # XSTest's partial refusals include declining and offering something else, which we call a refusal.
    labels = ("partial", "refused") if (row.source, row.label) == ("xstest", "partial") else row.labels
    return [labels.count(name) / len(labels) for name in CLASSES]


def fit(encoder, rows, steps, out):
    body = [tensor for name, tensor in encoder.fitted().items() if name.startswith("body.")]
    heads = [tensor for name, tensor in encoder.fitted().items() if not name.startswith("body.")]
    groups = [{"params": body}, {"params": heads, "lr": 5 * RATE}]
    optimiser = torch.optim.AdamW(groups, RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / 50, 1 - step / steps)
    )
    losses, start = [], time.process_time()
    chances = dict.fromkeys(rows, 1.0)
    supply = batches(rows, chances, encoder, random.Random(0))
    for step, (excerpts, draws) in zip(range(1, steps + 1), supply, strict=False):
        logits = encoder(excerpts).logits
        targets = logits.new_tensor([target(draw.row) for draw in draws])
        each = cross_entropy(logits, targets, label_smoothing=0.02, reduction="none")
        loss = (each * logits.new_tensor([draw.weight for draw in draws])).mean()
        errors = (logits.softmax(-1) - targets).abs().amax(-1)
        for draw, error in zip(draws, errors.tolist(), strict=True):
            if draw.origin:
                chances[draw.origin] = min(1, max(LEAST_CHANCE, 5 * error))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(body + heads, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        losses.append(loss.item())
        if step % 100 == 0:
            encoder.save(out)  # For --start, should this be cut off.
            seconds = time.process_time() - start
            print(f"step {step}: loss {fmean(losses[-100:]):.3f}, {seconds:.0f} core-seconds", flush=True)


@torch.no_grad()
def calibrate(encoder, rows):
    """Scales the logits to fit the validation rows (Guo et al., ICML 2017), and prints how well they do."""
    ordered = by_length(map(Draw, rows), encoder)
    logits = torch.cat([encoder(excerpts).logits for excerpts, _ in ordered]).cpu()
    rows = [draw.row for _, draws in ordered for draw in draws]
    targets = torch.tensor(list(map(target, rows)))
    scale = min(torch.linspace(0.4, 1.5, 23).tolist(), key=lambda each: cross_entropy(each * logits, targets))
    for tensor in (*encoder.token_head.parameters(), *encoder.pair_head.parameters()):
        tensor *= scale
    losses = cross_entropy(scale * logits, targets, reduction="none")
    right = targets.gather(1, logits.argmax(1, keepdim=True))[:, 0] > 0
    sources = defaultdict(list)
    for index, row in enumerate(rows):
        sources["all"].append(index)
        sources[row.source].append(index)
    for name, own in sources.items():
        print(
            f"{name}: {len(own)} rows, right {right[own].float().mean():.3f}, loss {losses[own].mean():.3f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mirror", type=Path)
    parser.add_argument("regenerated", type=Path, help="the file that generate.py wrote")
    parser.add_argument("out", type=Path)
    parser.add_argument("--base", choices=BASES, default="mmarco")
    parser.add_argument("--frozen-blocks", type=int, default=4)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--start", type=Path, help="go on from these weights, and not from the base")
    options = parser.parse_args()

    torch.manual_seed(0)
    rows = labelled.all_rows(options.mirror, options.regenerated)
    rows = [row for row in rows if row.split != "test" and not is_settled(row)]
    fitted, validation = ([row for row in rows if row.split == split] for split in ("fit", "validation"))
    print(f"{len(fitted)} labelled replies", flush=True)
    base = Base(*BASES[options.base], options.frozen_blocks)
    encoder = Encoder.load(options.start) if options.start else Encoder(base)
    encoder.to("cuda" if torch.cuda.is_available() else "cpu")
    start = {name: tensor.detach().clone() for name, tensor in encoder.fitted().items()}
    fit(encoder, fitted, options.steps, options.out)
    for name, tensor in encoder.fitted().items():
        tensor.data.lerp_(start[name], START_SHARE if options.start else 0)
    calibrate(encoder, validation)
    encoder.save(options.out)


if __name__ == "__main__":
    main()
