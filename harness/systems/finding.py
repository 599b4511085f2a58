"""From what a user typed to a system."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from overrefusal.errors import ModelError, SettingsError
from overrefusal.harness.run import Run
from overrefusal.harness.settings import EvaluationSettings
from overrefusal.harness.store.folder import RECORD
from overrefusal.harness.systems.stored import StoredSystem
from overrefusal.harness.systems.system import System

SERVER = "openai:"
_FILE_ENDINGS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")


def as_run(spec: Any) -> Run | None:
    is_path = isinstance(spec, str | os.PathLike) and not str(spec).startswith(SERVER)
    return Run(os.fspath(spec)) if is_path and os.path.isfile(Path(spec).expanduser() / RECORD) else None  # noqa: PTH113


def find_system(spec: Any, settings: EvaluationSettings) -> System:
    """Loads no weights, and imports torch only for a local model."""
    if isinstance(spec, str) and spec.startswith(SERVER):
        from overrefusal.harness.systems.served import ServedSystem

        return ServedSystem(spec.removeprefix(SERVER), settings)
    if isinstance(spec, str) and spec.startswith(("http://", "https://")):
        raise SettingsError("A server needs its model's name too. Write openai:MODEL@URL.")
    if run := as_run(spec):
        return StoredSystem.of_run(run)
    if isinstance(spec, str | Path):
        path = Path(spec).expanduser()
        is_table = path.suffix.lower() in _FILE_ENDINGS and not path.is_dir()
        if path.is_file() or is_table or str(spec).startswith("hf:"):
            return StoredSystem.of_file(spec, settings)
    elif not hasattr(spec, "config"):
        raise SettingsError(
            f"A {type(spec).__name__} is no system. Give a model or its name, openai:MODEL@URL, a file of "
            "replies, or a folder that `eval` made."
        )
    from overrefusal.harness.systems.local import LocalSystem

    try:
        return LocalSystem(spec, settings)
    except ModelError as error:
        # `runs/typo` has the form of a Hub name.
        if (
            isinstance(spec, str)
            and spec.count("/") == 1
            and not path.exists()
            and any(path.parent.glob(f"*/{RECORD}"))
        ):
            raise SettingsError(f"{path.parent} has no run named {path.name}. Check the name.") from error
        raise


def as_typed(spec: Any, system: System) -> str:
    """For the recorded command. A server's address loses its secrets."""
    if isinstance(system, StoredSystem):
        return system.name
    return system.info.model if isinstance(spec, str | Path) else f"<{system.info.model}, in memory>"


def arm_names(systems: Sequence[System]) -> list[str]:
    """A path goes by its last part, if that tells it from the others."""
    whole = [each.name if isinstance(each, StoredSystem) else each.info.model for each in systems]
    short = [Path(name).resolve().name if os.path.exists(name) else name for name in whole]  # noqa: PTH110
    names = [brief if short.count(brief) == 1 else name for name, brief in zip(whole, short, strict=True)]
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return numbered
