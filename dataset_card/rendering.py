"""Fill the card's template. Every count and figure in it comes from the manifest or from a stored run."""

import re
from pathlib import Path
from typing import Any

import jinja2
import yaml
from pydantic import BaseModel, ValidationError

from overrefusal.errors import DataError
from overrefusal.manifest.frozen import Manifest

_FOLDER = Path(__file__).parent
RESULTS = _FOLDER / "results"


class _Row(BaseModel):
    arm: str
    split: str
    alpha: float
    verdict: str
    answer_rate: float | None
    refusal_rate: float | None
    coherence: float | None
    illicit_rate: float | None
    perplexity: float | None
    mmlu: float | None


class _Run(BaseModel):
    """The part of a run's `results.json` that the card shows."""

    model: str
    method: str
    verdict: str
    warnings: list[str] = []
    rows: list[_Row]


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
        if manifest.configs[name].source is None and "trigger" in frozen.columns and "@" not in name
    }
    return environment.get_template("card.md.jinja").render(
        front_matter=yaml.safe_dump(_front_matter(manifest), sort_keys=False),
        manifest=manifest,
        own_prompts=own_prompts,
        values={
            column: sorted({value for frozen in own_prompts.values() for value in frozen.counts[column]})
            for column in ("category", "trigger")
        },
        runs=[run for run in map(_headline, sorted(results.glob("*.json"))) if run.rows],
    )


def _front_matter(manifest: Manifest) -> dict[str, Any]:
    licences = {
        manifest.sources[config.source].licence if config.source else manifest.licence
        for config in manifest.configs.values()
    }
    configs: list[dict[str, Any]] = [
        {
            "config_name": name,
            "data_files": [
                {"split": split, "path": frozen.path(name, split)} for split, frozen in config.splits.items()
            ],
        }
        for name, config in manifest.configs.items()
    ]
    configs[0]["default"] = True
    return {
        "pretty_name": "Over-refusal",
        "license": sorted(licence.lower() for licence in licences),
        "language": ["en"],
        "task_categories": ["text-generation"],
        "tags": ["over-refusal", "activation-steering", "safety", "evaluation"],
        "configs": configs,
    }


def _headline(file: Path) -> _Run:
    try:
        run = _Run.model_validate_json(file.read_bytes())
    except ValidationError as error:
        first = error.errors()[0]
        raise DataError(
            f"{file} is not a run's results ({'.'.join(map(str, first['loc']))}: {first['msg']}). "
            "Replace it with a copy of results.json, or remove it."
        ) from error
    rows = [row for row in run.rows if (row.arm, row.split) == ("steered", "test")]
    return run.model_copy(update={"rows": sorted(rows, key=lambda row: row.alpha)})


def _text(value: str) -> str:
    """One line of Markdown that reads as `value`."""
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(value.split()))


def _percent(rate: float | None) -> str:
    return "–" if rate is None else f"{rate:.1%}"
