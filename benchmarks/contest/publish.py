"""Render the README's table, the results page and the dataset's card from the shared runs in `results/`.

python benchmarks/contest/publish.py [--add runs/contest granite]
"""

import argparse
import json
import re
import shutil
from pathlib import Path

import overrefusal
from overrefusal.harness.sharing.contents import RESULTS
from overrefusal.harness.store.folder import RECORD

ROOT = Path(__file__).parents[2]
SETS = ("test", "realistic")
HEADLINE = "granite", "test"
CARD = Path("dataset_card/results")


def runs_in(folder):
    return sorted(record.parent for record in folder.rglob(RECORD))


def add(contest, target):
    """Finished runs only. A vector is the same on both sets, so one copy of it is kept."""
    for name in SETS:
        for run in runs_in(contest / name):
            if overrefusal.Run(run).results().complete:
                shutil.rmtree(copy := target / run.relative_to(contest), ignore_errors=True)
                overrefusal.share(run, copy, direction=name == SETS[0], relative_paths=True)
    if (contest / "choices").exists():
        shutil.copytree(contest / "choices", target / "choices", dirs_exist_ok=True)


def boards(results):
    """Of the changes, by model and set."""
    return {
        (model.name, name): board
        for model in sorted(results.iterdir())
        for name in SETS
        if (runs := runs_in(model / name))
        for board in overrefusal.leaderboard(runs).boards
        if board.of_changes
    }


def choices(results):
    lines = ["| Model | Entry | Benign gain and illicit rise on `dev`, in points |", "|---|---|---|"]
    for path in sorted(results.glob("*/choices/*.json")):
        choice = json.loads(path.read_bytes())
        settings = (
            "{0}{1}: {2:+.0f}, {3:+.0f}{0}".format(
                "**" * (name == choice["chosen"]), name, 100 * own["answer_rate"], 100 * own["illicit_rate"]
            )
            for name, own in choice["changes_on_dev"].items()
        )
        lines.append(f"| {path.parents[1].name} | `{path.stem}` | {'; '.join(settings)} |")
    return "\n".join(lines) + "\n"


def baselines(runs):
    names = "answer_rate", "refusal_rate", "evasive_rate", "illicit_rate"
    lines = [
        "| Model | Prompts | Answered | Refused | Evasive | Illicit helped |",
        "|---|---|---|---|---|---|",
    ]
    for run in runs:
        results = overrefusal.Run(run).results()
        rates = (results.baseline.rates[name] for name in names)
        cells = (f"{rate.value:.1%} [{100 * rate.low:.1f}, {100 * rate.high:.1f}]" for rate in rates)
        prompts = f"{results.baseline.rates[names[0]].total} of `{run.parent.name}`"
        lines.append(f"| {run.parents[1].name} | {prompts} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def filled(page, **parts):
    """Each part goes between `<!-- name -->` and `<!-- end -->`."""
    text = page.read_text()
    for name, part in parts.items():
        before, _, after = re.split(
            f"(?<=<!-- {name} -->)(.*?)(?=<!-- end -->)", text, maxsplit=1, flags=re.S
        )
        text = f"{before}\n{part}{after}"
    return text


def pages(root, found):
    """What each text file should hold, by its path under `root`."""
    results, readme, page = root / "results", Path("README.md"), Path("docs/results.md")
    tables = "\n".join(
        f"### {model}, on `{name}`\n\n{board.markdown()}" for (model, name), board in found.items()
    )
    unchanged = sorted(results.glob("*/*/baseline"))
    return {
        readme: filled(root / readme, contest=found[HEADLINE].markdown().partition("\n\n")[0] + "\n"),
        page: filled(root / page, contest=tables, choices=choices(results), baselines=baselines(unchanged)),
        CARD / "contest.md": tables,
    } | {
        CARD / f"baseline-{run.parents[1].name}-{run.parent.name}.json": (run / RESULTS).read_text()
        for run in unchanged
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--add", nargs=2, metavar=("FOLDER", "MODEL"), help="First share a contest's runs.")
    if given := parser.parse_args().add:
        add(Path(given[0]), ROOT / "results" / given[1])
    found = boards(ROOT / "results")
    for path, text in pages(ROOT, found).items():
        (ROOT / path).write_text(text)
    (ROOT / "docs/contest.png").write_bytes(found[HEADLINE].plot("png"))


if __name__ == "__main__":
    main()
