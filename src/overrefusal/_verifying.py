"""`verify`, for either kind of folder that is published."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from overrefusal.builder import BuiltDataset
    from overrefusal.harness.sharing import SharedRun


def verify(directory: str | os.PathLike[str]) -> "BuiltDataset | SharedRun":
    """Check a built dataset or a shared run, with no network. The error names all that differs."""
    from overrefusal.harness.sharing import verify_shared
    from overrefusal.harness.store.folder import RECORD, SHARED

    folder = Path(directory).expanduser()
    is_run = (folder / RECORD).exists() and not (folder / "manifest.json").exists()
    if is_run or (folder / SHARED).exists():
        return verify_shared(folder)
    from overrefusal import builder  # Importing `datasets` takes seconds.

    return builder.verify(folder)
