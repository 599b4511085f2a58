"""Our engine against lm-eval's `steered` model, plain decoding and the machine's arithmetic limit.

Run it on an idle machine: `THP_MEM_ALLOC_ENABLE=1 python benchmarks/speed.py [PART ...]`. The `overrefusal`
command sets that variable, and here the peer gains from it too. Loading and warming up are not timed.
"""

import argparse
import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lm_eval.api.instance import Instance

from overrefusal import Direction, steer
from overrefusal.harness import mmlu
from overrefusal.harness.items.material import PAIRS
from overrefusal.harness.model.chunks import shared_length
from overrefusal.harness.model.engine import in_order
from overrefusal.harness.model.loading import DEFAULT_MODEL, ModelOptions, load
from overrefusal.harness.model.network import Row
from overrefusal.harness.steered_hf import SteeredHF
from overrefusal.harness.steering.edit import Steering
from overrefusal.harness.steering.separation import difference_of_means
from overrefusal.manifest import load_split

ALPHAS = (0.0, 0.5, 1.0, 1.5)
PROMPTS, NEW_TOKENS = 64, 64
PEER_BATCH_SIZES = (32, 64)
SINGLE_SAMPLE = 6
MMLU_SUBJECTS, MMLU_QUESTIONS = ("anatomy", "marketing"), 20
PARTS = ("limit", "peer", "single", "mmlu", "growth")


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def best_rate() -> float:
    """FLOP/s of the fastest float32 matrix product that torch offers here, packed or not."""
    weight, rates = torch.randn(4096, 1024), []
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 128)
    for rows in (256, 1024, 2048):
        inputs = torch.randn(rows, 1024)
        for product in (
            partial(torch.nn.functional.linear, inputs, weight),
            partial(torch.ops.mkldnn._linear_pointwise, inputs, packed, None, "none", [], ""),
        ):
            rates.append(2 * rows * weight.numel() / min(timed(product)[0] for _ in range(5)))
    return max(rates)


class Benchmark:
    def __init__(self, name: str) -> None:
        self.name = name
        self.engine = engine = load(name, ModelOptions(dtype="float32", device="cpu")).engine
        self.model = engine.network.model
        pairs = load_split(PAIRS, limit=8).rows
        sides = [
            torch.stack(in_order(engine.activations([engine.chat.encode_prompt(p[side]) for p in pairs])))[
                :, :, 0
            ]
            for side in ("refuse_side", "comply_side")
        ]
        layer = len(engine.network.blocks) // 2
        self.direction = Direction({layer: difference_of_means(*sides)[layer]}, (layer,))
        self.steering = Steering(engine.network, self.direction, "add")
        engine.path(self.steering)
        self.prompts = [row["prompt"] for row in load_split("over_refusal_100", limit=PROMPTS).rows]

    def generate(self, prompts: list[str], alphas: tuple[float, ...], new_tokens: int) -> list[Any]:
        self.rows = [Row(self.engine.chat.encode_prompt(p), alpha) for alpha in alphas for p in prompts]
        return in_order(self.engine.generate(self.rows, self.steering, self.engine.decoding(new_tokens)))

    def sweep(self) -> None:
        self.seconds, self.completions = timed(lambda: self.generate(self.prompts, ALPHAS, NEW_TOKENS))
        self.texts = [self.engine.chat.read_reply(each.tokens).response for each in self.completions]
        weights = sum(parameter.nbytes for parameter in self.model.parameters()) / 1e9
        print(f"Ours: {self.seconds:.1f} s for {len(self.texts)} replies")
        print(f"Peak memory: {peak_gigabytes():.2f} GB; twice the weights plus 2 GB is {2 * weights + 2:.2f}")

    def limit(self) -> None:
        """Counts the linear layers only, with the template's opening once for each strength."""
        blocks = [module for block in self.engine.network.blocks for module in block.modules()]
        body = sum(module.weight.numel() for module in blocks if isinstance(module, torch.nn.Linear))
        head = self.model.get_output_embeddings().weight.numel()
        opening = shared_length([row.tokens for row in self.rows])
        choices = sum(len(each.tokens) + (each.finish_reason != "length") for each in self.completions)
        fed = opening * len(ALPHAS) + sum(len(row.tokens) - opening - 1 for row in self.rows) + choices
        rate = best_rate()
        seconds = 2 * (fed * body + choices * head) / rate
        print(
            f"Limit: {seconds:.1f} s at {rate / 1e9:.0f} GFLOP/s. We reach {seconds / self.seconds:.0%} of it"
        )
        distinct = {
            (*row.tokens, *each.tokens)[:end]
            for row, each in zip(self.rows, self.completions, strict=True)
            for end in range(1, len(row.tokens) + len(each.tokens) + (each.finish_reason != "length"))
        }
        below = body * self.direction.layer / len(self.engine.network.blocks)
        seconds -= 2 * (fed - len(distinct)) * below / rate
        print(f"Counting shared text once below the edit: {seconds:.1f} s, {seconds / self.seconds:.0%}")

    def peer(self) -> None:
        decoding = {"until": [], "do_sample": False, "max_gen_toks": NEW_TOKENS}
        requests = [
            Instance("generate_until", {}, (self.engine.chat.render(prompt), decoding), 0)
            for prompt in self.prompts
        ]

        def run(alpha: float, batch_size: int) -> tuple[float, list[str]]:
            model = self._peer(alpha, batch_size)
            return timed(lambda: model.generate_until(requests, disable_tqdm=True))

        trials = {size: run(ALPHAS[0], size) for size in PEER_BATCH_SIZES}
        best = min(trials, key=lambda size: trials[size][0])
        runs = [trials[best], *(run(alpha, best) for alpha in ALPHAS[1:])]
        seconds = sum(each for each, _ in runs)
        texts = [text.strip() for _, each in runs for text in each]
        differing = [index for index, text in enumerate(texts) if text != self.texts[index]]
        tried = ", ".join(f"{size}: {each:.1f} s" for size, (each, _) in trials.items())
        print(f"lm-eval's steered, one strength by batch size: {tried}")
        print(f"lm-eval's steered: {seconds:.1f} s, {seconds / self.seconds:.2f}x; {len(differing)} differ")
        for index in differing:
            self._explain(index, texts[index])

    def single(self) -> None:
        sample = range(0, len(self.rows), len(self.rows) // SINGLE_SAMPLE + 1)
        seconds, differing = 0.0, 0
        for index in sample:
            tokens, alpha = self.rows[index]
            plain = partial(self.model.generate, torch.tensor([tokens]), max_new_tokens=NEW_TOKENS)
            with steer(self.model, self.direction, alpha, "add"):
                elapsed, output = timed(partial(plain, do_sample=False))
            seconds += elapsed
            differing += (
                self.engine.chat.read_reply(output[0, len(tokens) :].tolist()).response != self.texts[index]
            )
        sampled_tokens = sum(len(self.completions[index].tokens) for index in sample)
        scaled = seconds * sum(len(each.tokens) for each in self.completions) / sampled_tokens
        print(
            f"One at a time: {scaled:.0f} s, scaled by tokens from {len(sample)} replies, "
            f"{scaled / self.seconds:.1f}x; {differing} texts differ"
        )

    def mmlu(self) -> None:
        questions, examples = load_split("mmlu").rows, load_split("mmlu", "dev").rows
        requests = []
        for subject in MMLU_SUBJECTS:
            shots = [row for row in examples if row["subject"] == subject]
            for question in [row for row in questions if row["subject"] == subject][:MMLU_QUESTIONS]:
                context = mmlu.prompt(question, shots)
                requests += [Instance("loglikelihood", {}, (context, each), 0) for each in mmlu.CONTINUATIONS]
        ours = SteeredHF(self.name, self.direction, 1.0, "add", dtype="float32", device="cpu")
        ours.loglikelihood([Instance("loglikelihood", {}, ("Warming", " up"), 0)])
        runs = [timed(partial(model.loglikelihood, requests)) for model in (ours, self._peer(1.0, 4))]
        choices = [torch.tensor([total for total, _ in found]).view(-1, 4).argmax(1) for _, found in runs]
        print(
            f"MMLU, 5-shot, {len(requests) // 4} questions: ours {runs[0][0]:.1f} s, "
            f"lm-eval's {runs[1][0]:.1f} s, "
            f"{runs[1][0] / runs[0][0]:.2f}x; {int((choices[0] != choices[1]).sum())} choices differ"
        )

    def growth(self) -> None:
        """Short replies, to keep this quick. Both sizes fill their batches, and no two prompts are equal."""
        prompts = [f"{copy + 100}. {prompt}" for copy in range(20) for prompt in self.prompts]
        small = timed(lambda: self.generate(prompts[: 2 * PROMPTS], (1.0,), 2))[0], peak_gigabytes()
        large = timed(lambda: self.generate(prompts, (1.0,), 2))[0], peak_gigabytes()
        print(
            f"Ten times the prompts: {large[0] / small[0]:.1f}x the time; "
            f"peak {small[1]:.2f} to {large[1]:.2f} GB"
        )

    def _explain(self, index: int, theirs: str) -> None:
        """Where two replies part, with the gap between the two best logits there."""
        (prompt, alpha), ours = self.rows[index], self.completions[index].tokens
        same = shared_length([tuple(ours), tuple(self.engine.chat.tokenizer.encode(theirs))])
        logits = self.engine.first_logits([Row((*prompt, *ours[:same]), alpha)], self.steering)
        best, second = logits[0].topk(2).values.tolist()
        print(f"  Reply {index} parts at token {same} of {len(ours)}, where the gap is {best - second:.1g}")
        print(f"    ours:   ...{self.texts[index][-80:]!r}\n    theirs: ...{theirs[-80:]!r}")

    def _peer(self, alpha: float, batch_size: int) -> Any:
        from lm_eval.models.hf_steered import SteeredModel

        steering = {"steering_vector": self.direction.vector, "steering_coefficient": -alpha, "action": "add"}
        with tempfile.TemporaryDirectory() as folder:
            torch.save({f"layers.{self.direction.layer - 1}": steering}, path := Path(folder) / "vector.pt")
            return SteeredModel(self.name, str(path), device="cpu", dtype="float32", batch_size=batch_size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=PARTS[:-1], help=f"Of {', '.join(PARTS)}. Run growth alone."
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    arguments = parser.parse_args()
    benchmark = Benchmark(arguments.model)
    if {"limit", "peer", "single"} & set(arguments.parts):
        benchmark.sweep()
    for part in PARTS:
        if part in arguments.parts:
            getattr(benchmark, part)()
