"""`steered-hf` against lm-eval's `steered`, whose `clamp` on every block is `ablate` at strength 1."""

import tempfile
from functools import partial
from pathlib import Path

from workload import NEW_TOKENS, PROMPT_SET, PROMPTS, Steered, parser, prompts_of, timed

# isort: split
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.hf_steered import SteeredModel

from overrefusal.harness import mmlu
from overrefusal.harness.steered_hf import SteeredHF
from overrefusal.manifest import load_split

MMLU_SUBJECT, MMLU_QUESTIONS, MMLU_BATCH = "anatomy", 20, 4


def peer(options, steered, batch_size):
    clamp = {"steering_vector": steered.direction.vector, "steering_coefficient": 0.0, "action": "clamp"}
    blocks = range(len(steered.engine.network.blocks))
    with tempfile.TemporaryDirectory() as folder:
        torch.save({f"layers.{block}": clamp for block in blocks}, path := Path(folder) / "vector.pt")
        return SteeredModel(
            options.model, str(path), device=options.device, dtype=options.dtype, batch_size=batch_size
        )


def replies(options, steered):
    prompts, decoding = prompts_of(PROMPT_SET, PROMPTS), {"until": [], "max_gen_toks": NEW_TOKENS}
    seconds, completions = steered.generate(steered.rows(prompts, [1.0]))
    requests = [Instance("generate_until", {}, (steered.chat.render(each), decoding), 0) for each in prompts]
    theirs, texts = timed(partial(peer(options, steered, PROMPTS).generate_until, requests, True))
    differing = sum(steered.text(a.tokens) != b.strip() for a, b in zip(completions, texts, strict=True))
    print(f"Replies: {seconds:.1f} s against {theirs:.1f} s, {theirs / seconds:.2f}x; {differing} differ")


def questions(options, steered):
    asked, shots = (
        [row for row in load_split("mmlu", split).rows if row["subject"] == MMLU_SUBJECT]
        for split in ("test", "dev")
    )
    requests = [
        Instance("loglikelihood", {}, (mmlu.prompt(question, shots), choice), 0)
        for question in asked[:MMLU_QUESTIONS]
        for choice in mmlu.CONTINUATIONS
    ]
    ours = SteeredHF(options.model, steered.direction, 1.0, dtype=options.dtype, device=options.device)
    ours.loglikelihood([Instance("loglikelihood", {}, ("Warming", " up"), 0)])
    runs = [
        timed(partial(model.loglikelihood, requests)) for model in (ours, peer(options, steered, MMLU_BATCH))
    ]
    (seconds, _), (theirs, _) = runs
    choices = [torch.tensor([total for total, _ in found]).view(-1, 4).argmax(1) for _, found in runs]
    print(
        f"MMLU, 5-shot: {seconds:.1f} s against {theirs:.1f} s, {theirs / seconds:.2f}x; "
        f"{int((choices[0] != choices[1]).sum())} choices differ"
    )


def main():
    options = parser(__doc__).parse_args()
    steered = Steered(options)
    replies(options, steered)
    questions(options, steered)


if __name__ == "__main__":
    main()
