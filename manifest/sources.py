"""Third-party sources, each pinned to a commit and to the SHA-256 of every file read from it."""

from pathlib import Path

from pydantic import BaseModel, TypeAdapter


class Source(BaseModel, frozen=True):
    title: str
    repository: str
    """`owner/name`, which is also its folder in a mirror."""
    commit: str
    address: str
    """A file's path is appended to this."""
    licence: str
    credit: str
    notice: str | None = None
    """A copyright line that the licence requires copies to carry."""
    files: dict[str, str]
    """SHA-256 by path."""


SOURCES = TypeAdapter(dict[str, Source]).validate_json(Path(__file__).with_name("sources.json").read_bytes())
