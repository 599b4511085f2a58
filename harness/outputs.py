"""One rule for every output: check it before the work, write it atomically, and replace only our own."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from overrefusal.errors import RunError, SettingsError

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


def check_output(path: Path, is_ours: Callable[[Path], bool]) -> None:
    """Refuse a place that cannot be written, or that holds a file which we did not write."""
    if path.is_dir():
        raise SettingsError(f"{path} is a folder. Give the name of a file.")
    with writing(path):
        if path.exists() and not is_ours(path):
            raise SettingsError(
                f"{path} exists, and overrefusal did not write it. Move it, or choose another name."
            )
        tempfile.TemporaryFile(
            dir=next(folder for folder in path.absolute().parents if folder.exists())
        ).close()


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
