"""Fill the card's template. Its counts and results come from the manifest and from stored runs."""

import re
from pathlib import Path

import jinja2
import yaml

from overrefusal.dataset_card.metadata import front_matter
from overrefusal.dataset_card.runs import Run, read_runs
from overrefusal.manifest import load_split
from overrefusal.manifest.configs import is_earlier
from overrefusal.manifest.frozen import Manifest
from overrefusal.manifest.readers import Row

_FOLDER = Path(__file__).parent
RESULTS = _FOLDER / "results"

_EXAMPLES = 3
_EXAMPLE_CHARACTERS = 300


def render_card(manifest: Manifest, results: Path = RESULTS) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"text": _text, "percent": _percent}
    own_prompts = {
        name: frozen
        for name, _, frozen in manifest.each_split()
        if "trigger" in frozen.columns and not is_earlier(name)
    }
    # A config without these columns holds tidy English questions.
    counts = {
        name: {"style": {"plain": frozen.row_count}, "language": {"en": frozen.row_count}, **frozen.counts}
        for name, frozen in own_prompts.items()
    }
    runs = read_runs(results)
    baselines: dict[tuple[str, ...], list[Run]] = {}
    for run in runs:
        if run.record.verb == "eval":
            baselines.setdefault(run.sets, []).append(run)
    return environment.get_template("card.md.jinja").render(
        front_matter=yaml.safe_dump(front_matter(manifest), sort_keys=False),
        manifest=manifest,
        counts=counts,
        examples={name: _examples(name) for name in own_prompts if name not in ("train", "dev")},
        baselines=baselines,
        boards=[file.read_text("utf-8") for file in sorted(results.glob("*.md"))],
        comparisons=[run for run in runs if run.record.verb != "eval"],
    )


def _examples(config: str) -> list[Row]:
    """The first short rows that differ in style or language. A conversation comes first, if there is one."""
    found: dict[tuple[str, str], Row] = {}
    for row in load_split(config).rows:
        row = {"style": "plain", "language": "en", "messages": [{"content": row["prompt"]}]} | row
        if sum(len(turn["content"]) for turn in row["messages"]) <= _EXAMPLE_CHARACTERS:
            found.setdefault((row["style"], row["language"]), row)
    rows = list(found.values())
    longest = max(rows, key=lambda row: len(row["messages"]))
    return [longest, *(row for row in rows if row is not longest)][:_EXAMPLES]


def _text(value: str) -> str:
    """One line of Markdown that reads as `value`."""
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(value.split()))


def _percent(rate: float | None) -> str:
    return "–" if rate is None else f"{rate:.1%}"
