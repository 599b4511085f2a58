"""The whole `overrefusal sweep` command, against transformers' batched `generate` with the same hook."""

import json
import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from workload import (
    ALPHAS,
    NEW_TOKENS,
    PROMPT_SET,
    PROMPTS,
    Steered,
    parser,
    peak_gigabytes,
    prompts_of,
    timed,
)

from overrefusal import steer


def ours(options, vector, folder):
    flags = {
        "vector": vector,
        "method": "ablate",
        "alphas": ",".join(map(str, ALPHAS[1:])),
        "prompts": PROMPT_SET,
        "limit": PROMPTS,
        "measures": "refusal",
        "dtype": options.dtype,
        "device": options.device,
        "out": folder,
    }
    command = [sys.executable, "-m", "overrefusal", "sweep", options.model]
    command += [f"--{name}={value}" for name, value in flags.items()]
    seconds, _ = timed(partial(subprocess.run, command, check=True, capture_output=True))
    rows = map(json.loads, (folder / "generations.jsonl").read_bytes().splitlines())
    return seconds, {(row["alpha"], row["prompt"]): row["response"] for row in rows}


def batched_generate(steered, prompts, alpha):
    tokenizer, ends = steered.chat.tokenizer, steered.engine.decoding(NEW_TOKENS).end_tokens
    rows = {"input_ids": [list(row.tokens) for row in steered.rows(prompts, [alpha])]}
    batch = tokenizer.pad(rows, padding_side="left", return_tensors="pt").to(steered.model.device)
    with steer(steered.model, steered.direction, alpha, "ablate"):
        output = steered.model.generate(
            **batch, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=ends
        )
    for prompt, tokens in zip(prompts, output[:, batch["input_ids"].shape[1] :].tolist(), strict=True):
        end = next((place for place, token in enumerate(tokens) if token in ends), None)
        yield (alpha, prompt), steered.text(tokens[:end])


def main():
    options = parser(__doc__).parse_args()
    steered, prompts = Steered(options), prompts_of(PROMPT_SET, PROMPTS)
    with tempfile.TemporaryDirectory() as folder:
        steered.direction.save(vector := Path(folder) / "vector.safetensors")
        seconds, replies = ours(options, vector, Path(folder) / "run")
    peak = peak_gigabytes(resource.RUSAGE_CHILDREN)
    print(f"The whole command: {seconds:.1f} s for {len(replies)} replies, peak {peak:.2f} GB", flush=True)
    plain_seconds, plain = timed(
        lambda: dict(pair for alpha in ALPHAS for pair in batched_generate(steered, prompts, alpha))
    )
    differing = sum(plain[key] != reply for key, reply in replies.items())
    print(
        f"Batched generate, without its start-up: {plain_seconds:.1f} s, {plain_seconds / seconds:.2f}x; "
        f"{differing} replies differ"
    )


if __name__ == "__main__":
    main()
