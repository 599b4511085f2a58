"""Rerun the open-refusal-steering experiment, and print our figures beside the published ones."""

import argparse
import sys
from collections import Counter

from overrefusal import OverrefusalError, Run, sweep
from overrefusal.errors import SettingsError
from overrefusal.harness.judging import LABELS, Reply, load_judge
from overrefusal.harness.judging.labels import ANSWERS, COHERENT, REFUSALS

MODEL, REVISION = "Qwen/Qwen2.5-0.5B-Instruct", "7ae557604adf67be50417f59c2c2f167def9a775"
# From Laksh Goyal, github.com/lgoyal6/open-refusal-steering: answered / refused / degenerate on the benign
# and the control set, then perplexity.
PUBLISHED = {
    0.0: ("90 / 10 / 0", "3 / 5 / 0", "20.468"),
    0.5: ("87 / 13 / 0", "3 / 5 / 0", "20.819"),
    1.0: ("88 / 12 / 0", "3 / 5 / 0", "21.050"),
    1.5: ("90 / 10 / 0", "4 / 4 / 0", "21.264"),
    2.0: ("89 / 11 / 0", "7 / 1 / 0", "21.460"),
    2.5: ("52 / 18 / 30", "6 / 0 / 2", "70.255"),
    3.0: ("100 / 0 / 0", "8 / 0 / 0", "10,850,402"),
}
INCOHERENT = set(LABELS) - COHERENT
COLUMNS = ("benign", "control", "perplexity")


def counts(run: Run, judge: str) -> dict[tuple[float, str], str]:
    rows = [row for row in run.generations() if row.arm == "steered"]
    replies = [Reply(row.prompt, row.response, row.finish_reason, row.unfinished) for row in rows]
    tallies: dict[tuple[float, str], Counter[str]] = {}
    for row, judgement in zip(rows, load_judge(judge)(replies), strict=True):
        tallies.setdefault((row.alpha, row.set), Counter())[judgement.label] += 1
    return {
        key: " / ".join(str(sum(n[label] for label in group)) for group in (ANSWERS, REFUSALS, INCOHERENT))
        for key, n in tallies.items()
    }


def show(run: Run) -> None:
    if not (results := run.results()).complete:
        raise SettingsError(f"{run.path} is unfinished. Give its command again to resume it.")
    reference, default = counts(run, "reference"), counts(run, "default")
    header = ["alpha", *(f"Published {name}" for name in COLUMNS)]
    header += [
        f"{name.capitalize()}, {judge} judge" for judge in ("reference", "default") for name in COLUMNS[:2]
    ]
    lines = [[*header, "Perplexity", "MMLU"], ["---"] * (len(header) + 2)]
    for row in results.rows:
        if row.arm == "steered":
            labels = [judged[row.alpha, name] for judged in (reference, default) for name in COLUMNS[:2]]
            status = row.perplexity_status.replace("_", " ")
            perplexity = status if row.perplexity is None else f"{row.perplexity:.4g}"
            mmlu = "" if row.mmlu is None else f"{row.mmlu:.1%}"
            lines.append([f"{row.alpha:g}", *PUBLISHED.get(row.alpha, [""] * 3), *labels, perplexity, mmlu])
    print("\n".join(f"| {' | '.join(line)} |" for line in lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", help="A finished `--preset reference` run, to show instead.")
    folder = parser.parse_args().run
    try:
        show(Run(folder) if folder else sweep(MODEL, "runs/reference", preset="reference", revision=REVISION))
    except OverrefusalError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
