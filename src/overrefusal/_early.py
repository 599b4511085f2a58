"""Finding a mistyped value before torch and the rest take their seconds to load."""

import os
from collections.abc import Mapping
from typing import Any

from overrefusal.errors import VectorError
from overrefusal.harness.settings import EvaluationSettings, Settings


def check_options(verb: str, options: Mapping[str, Any]) -> None:
    """The library checks them again, with what only it can know."""
    if verb in ("sweep", "learn"):
        Settings.resolve(options)
    else:
        # A folder made by `eval` may bring the temperature that --samples needs.
        EvaluationSettings.resolve({"temperature": 1, **options})
    if _is_absent(vector := options.get("vector")):
        raise VectorError(f"There is no file {vector}. Check the path after --vector.")
    for source in filter(_is_absent, map(options.get, ("prompts", "control", "train"))):
        from overrefusal.harness.items.loading import is_config, load_prompts

        if not is_config(source) and not str(source).startswith("hf:"):
            load_prompts(str(source), None)  # It says what is wrong.


def _is_absent(path: str | None) -> bool:
    return path is not None and not os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111
