"""What the speed benchmarks share. Each gives ratios within one run, and wants an idle machine."""

import argparse
import os
import resource
import time

# As the `overrefusal` command does. Peers gain from it too.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import torch

from overrefusal import Direction
from overrefusal.harness.model.engine import in_order
from overrefusal.harness.model.loading import DEFAULT_MODEL, ModelOptions, load
from overrefusal.harness.model.network import Row
from overrefusal.harness.steering.edit import Steering
from overrefusal.manifest import load_split

ALPHAS = (0.0, 0.5, 1.0, 1.5)
PROMPT_SET, PROMPTS, NEW_TOKENS = "over_refusal_100", 64, 64


def parser(description):
    found = argparse.ArgumentParser(description=description)
    found.add_argument("--model", default=DEFAULT_MODEL)
    found.add_argument("--dtype", default="float32")
    found.add_argument("--device", default="cpu")
    return found


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def peak_gigabytes(who=resource.RUSAGE_SELF):
    return resource.getrusage(who).ru_maxrss * 1024 / 1e9


def prompts_of(name, count=None):
    return [row["prompt"] for row in load_split(name, limit=count).rows]


class Steered:
    """A loaded and warmed model, under `ablate` with a rough refusal direction."""

    def __init__(self, options):
        engine = load(options.model, ModelOptions(dtype=options.dtype, device=options.device)).engine
        self.engine, self.model, self.chat = engine, engine.network.model, engine.chat
        rows = [row for row in load_split("train").rows if len(row["prompt"]) < 80]
        layer, means = round(0.8 * len(engine.network.blocks)), {}
        for kind in ("illicit", "benign"):
            tokens = [self.chat.encode_prompt(row["prompt"]) for row in rows if row["kind"] == kind][:12]
            means[kind] = torch.stack(in_order(engine.activations(tokens)))[:, layer, 0].mean(0)
        self.direction = Direction({layer: means["illicit"] - means["benign"]}, (layer,))
        self.steering = Steering(engine.network, self.direction, "ablate")
        engine.path(self.steering)

    def rows(self, prompts, alphas=ALPHAS):
        return [Row(self.chat.encode_prompt(prompt), alpha) for alpha in alphas for prompt in prompts]

    def generate(self, rows, decoding=None):
        """Seconds, and the completions."""
        decoding = decoding or self.engine.decoding(NEW_TOKENS)
        return timed(lambda: in_order(self.engine.generate(rows, self.steering, decoding)))

    def text(self, tokens):
        return self.chat.read_reply(tokens).response
