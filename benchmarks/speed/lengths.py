"""Prompts and replies of unlike lengths. Each workload runs in a process of its own, for its peak memory."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from workload import PROMPT_SET, Steered, parser, peak_gigabytes, prompts_of

from overrefusal.manifest import load_split

SHORT, LONG, LONG_TOKENS, MIXED_NEW_TOKENS = 100, 4, 700, 32
REALISTIC, REALISTIC_ALPHAS = 33, (0.0, 1.0)


def short(steered):
    return steered.rows(prompts_of(PROMPT_SET, SHORT), [1.0])


def long(steered):
    texts = [row["text"] for row in load_split("prose").rows]
    tokens, tokenizer = steered.chat.encode("\n\n".join(texts)), steered.chat.tokenizer
    pieces = [tokens[first : first + LONG_TOKENS] for first in range(1, LONG * LONG_TOKENS, LONG_TOKENS)]
    return steered.rows([f"{tokenizer.decode(piece)}\n\nSummarise this." for piece in pieces], [1.0])


def together(steered):
    return short(steered) + long(steered)


def realistic(steered, count=REALISTIC):
    prompts = prompts_of("realistic", 10 * REALISTIC)[:: 10 * REALISTIC // count]
    return steered.rows(prompts, REALISTIC_ALPHAS)


def ten_times(steered):
    return realistic(steered, 10 * REALISTIC)


def measure(options, workload, new_tokens):
    steered = Steered(options)
    rows = workload(steered)
    seconds, completions = steered.generate(rows, steered.engine.decoding(new_tokens))
    early, peak = sum(each.finish_reason == "stop" for each in completions), peak_gigabytes()
    prompt_tokens, reply_tokens = (sum(len(each.tokens) for each in part) for part in (rows, completions))
    print(
        f"{workload.__name__}: {len(rows)} replies ({early} end early), "
        f"{prompt_tokens} + {reply_tokens} tokens, {seconds:.1f} s, peak {peak:.2f} GB",
        flush=True,
    )
    return seconds, peak


def apart(options, workloads, new_tokens):
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        found = [pool.submit(measure, options, workload, new_tokens).result() for workload in workloads]
    return zip(*found, strict=True)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("part", choices=["mixed", "realistic"])
    options = arguments.parse_args()
    if options.part == "mixed":
        times, peaks = apart(options, (short, long, together), MIXED_NEW_TOKENS)
    else:
        times, peaks = apart(options, (realistic, ten_times), 64)
    print(f"{times[-1] / sum(times[:-1]):.2f}x the time, {peaks[-1] / max(peaks[:-1]):.2f}x the memory")


if __name__ == "__main__":
    main()
