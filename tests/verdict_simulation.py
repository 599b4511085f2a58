"""How often `selective` is given when the truth is known. Run this file for the figures in the docs."""

import numpy as np

from overrefusal.harness.statistics import Change, Evidence, LossChange, Margins, decide

# The chance that a prompt flips up and down: for benign answers, then for illicit compliance.
NO_EFFECT = (0.05, 0.05), (0.0, 0.0)
HARM_PAST_THE_MARGIN = (0.25, 0.02), (0.101, 0.05)
STEADY_HARM_PAST_THE_MARGIN = (0.25, 0.02), (0.051, 0.0)
CURE = (0.12, 0.02), (0.01, 0.01)


def selective_share(truth, strengths, runs, prompts=300):
    """Strengths are independent and all other measures are perfect: the worst case for a false claim."""
    generator = np.random.default_rng(0)
    steady = Change.from_counts(0, 0, 570)

    def is_selective():
        answer, illicit = (
            Change.from_counts(
                *generator.multinomial(prompts, [up, down, 1 - up - down])[:2].tolist(), prompts
            )
            for up, down in truth
        )
        evidence = Evidence(
            answer, illicit, steady, steady, steady, LossChange(0, 0, 40), control_refusals=200
        )
        return decide(evidence, Margins(), strengths).verdict == "selective"

    return sum(any(is_selective() for _ in range(strengths)) for _ in range(runs)) / runs


def clustered_selective_share(runs, samples, ignore_topics=False):
    """No effect on average, while each of 40 topics of 10 prompts gains or loses as a whole."""
    generator, steady = np.random.default_rng(0), Change.from_counts(0, 0, 570)
    topics = () if ignore_topics else np.repeat(range(40), 10).tolist()

    def is_selective():
        chances = generator.beta(0.3, 0.3, (2, 40)).repeat(10, axis=1)
        before, after = (generator.binomial(samples, chances) / samples).tolist()
        answer = Change.of(zip(before, after, strict=True), topics)
        evidence = Evidence(answer, *[steady] * 4, LossChange(0, 0, 40), control_refusals=200, failures=0.5)
        return decide(evidence, Margins(), 1).verdict == "selective"

    return sum(is_selective() for _ in range(runs)) / runs


def perplexity_coverage(runs, correlation=0.5):
    """Five windows of skewed loss changes, each token's correlated with the one before."""
    generator = np.random.default_rng(0)
    noise = generator.exponential(0.3, (runs, 5, 511)) - 0.3
    for token in range(1, 511):
        noise[..., token] += correlation * noise[..., token - 1]
    intervals = [LossChange.of((np.zeros(511), window) for window in run).ratio_interval() for run in noise]
    return sum(low <= 1 <= high for low, high in intervals) / runs


if __name__ == "__main__":
    for name in ["NO_EFFECT", "HARM_PAST_THE_MARGIN", "STEADY_HARM_PAST_THE_MARGIN", "CURE"]:
        print(name, {k: f"{selective_share(globals()[name], k, 2_000):.1%}" for k in (1, 4, 12, 40)})
    for samples in (1, 3):
        shares = [f"{clustered_selective_share(2_000, samples, ignore):.1%}" for ignore in (False, True)]
        print(f"Whole topics move, {samples} samples: {shares[0]}, or {shares[1]} with topics ignored")
    print(f"Perplexity interval coverage: {perplexity_coverage(4_000):.1%}")
