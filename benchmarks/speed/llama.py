"""The engine under `ablate`, against llama.cpp's unsteered batched benchmark in each of its types.

It needs conda-forge's `llama.cpp` on the PATH. Prompts are random, and no reply ends early.
"""

import json
import random
import runpy
import subprocess
import tempfile
from pathlib import Path

from workload import Steered, parser

# isort: split
import torch

from overrefusal.harness.model.generation import Decoding
from overrefusal.harness.model.network import Row

ROWS, PROMPT_TOKENS, NEW_TOKENS = 128, 20, 32


def run(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout


def llama_seconds(model):
    sizes = "-npp", PROMPT_TOKENS, "-ntg", NEW_TOKENS, "-npl", ROWS, "-c", 256 * ROWS
    printed = run(
        "llama-batched-bench", "-m", model, *sizes, "-t", torch.get_num_threads(), "--output-format", "jsonl"
    )
    return next(json.loads(line)["t"] for line in printed.splitlines() if line.startswith("{"))


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--types", nargs="+", default=["F32", "F16", "BF16"], help="llama.cpp's names")
    options = arguments.parse_args()
    steered, draw = Steered(options), random.Random(0)
    vocabulary = range(256, steered.engine.network.vocabulary // 2)
    rows = [Row(tuple(draw.sample(vocabulary, PROMPT_TOKENS)), 1.0) for _ in range(ROWS)]
    # llama.cpp feeds in each new token, the last too, which is one more choice by our count.
    seconds, _ = steered.generate(rows, Decoding(NEW_TOKENS + 1, ()))
    print(f"Ours, {options.dtype}: {seconds:.1f} s", flush=True)
    del steered
    write_gguf = runpy.run_path(Path(__file__).parents[2] / "tests/gguf_models.py")["write_gguf"]
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(options.model, whole := Path(folder) / "F32.gguf")
        for name in options.types:
            if (model := Path(folder) / f"{name}.gguf") != whole:
                run("llama-quantize", whole, model, name)
            theirs = llama_seconds(model)
            print(f"llama.cpp, {name}: {theirs:.1f} s, {theirs / seconds:.2f}x", flush=True)


if __name__ == "__main__":
    main()
