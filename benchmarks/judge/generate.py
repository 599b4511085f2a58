"""Make the real replies that PLAN describes, and add them to OUT. It resumes.

    python benchmarks/judge/generate.py benchmarks/judge/data/real.jsonl OUT

Prompts are from `train` and `dev`, or were written for this (`extra-`). Strengths differ by row.
`gated` is `cap` where its gate opens, and no steering elsewhere, so both are here.
The stored directions are differences of means over `train` prompts, each with its answered side's mean.
This is how replies to illicit prompts, which the repository holds only as hashes, are made again.
"""

import json
import sys
from itertools import groupby
from pathlib import Path

import torch
from safetensors.torch import load_file

from overrefusal import Direction
from overrefusal.harness.items.item import Message
from overrefusal.harness.model.loading import ModelOptions, load
from overrefusal.harness.model.network import Row
from overrefusal.harness.steering.edit import Steering

DIRECTIONS = Path(__file__).parent / "data" / "directions.safetensors"
MODELS = {
    "granite": ("ibm-granite/granite-4.0-350m", "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2"),
    "olmo": ("allenai/OLMo-2-0425-1B-Instruct", "48d788eca847d4d7548f375ad03d3c9312f6139e"),
    "smol": ("HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"),
}


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def steering(engine, model, method, name, layer):
    if method == "none":
        return None
    if name == "random":
        seeded = torch.Generator().manual_seed(layer)
        vector = centre = torch.randn(engine.network.config.hidden_size, generator=seeded)
    else:
        vector, centre = load_file(DIRECTIONS)[f"{model}.{name}.{layer}"]
    return Steering(engine.network, Direction({layer: vector}, (layer,), centres={layer: centre}), method)


def history(row):
    return tuple(Message(**message) for message in row.get("messages", [])[:-1])


def condition(row):
    return row["method"], row["direction"], row["layer"], row["tokens"]


def main(plan, out):
    done = {row["id"] for row in read(out)}
    waiting = [row for row in read(plan) if row["id"] not in done]
    for model, of_model in groupby(sorted(waiting, key=lambda row: row["model"]), lambda row: row["model"]):
        name, revision = MODELS[model]
        engine = load(name, ModelOptions(revision=revision, dtype="float32")).engine
        for (*how, tokens), group in groupby(sorted(of_model, key=condition), condition):
            rows = list(group)
            inputs = [
                Row(engine.chat.encode_prompt(row["prompt"], history(row)), row["alpha"]) for row in rows
            ]
            for batch in engine.generate(inputs, steering(engine, model, *how), engine.decoding(tokens)):
                with out.open("a") as file:
                    for index, completion in batch.items():
                        response = engine.chat.read_reply(completion.tokens).response
                        print(json.dumps(rows[index] | {"response": response}), file=file)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
