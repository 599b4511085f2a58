"""Writing that a kill or a full disk cannot leave half done."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from overrefusal.errors import RunError

DRAFT_SUFFIX = ".partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror}. What was stored is safe. "
            "Free some space or make the folder writable; the same command then resumes."
        ) from error


def replace_file(path: Path, content: bytes) -> None:
    """A reader sees the old content or the new, never a part."""
    draft = path.with_name(path.name + DRAFT_SUFFIX)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
