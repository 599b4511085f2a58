"""The bytes of pinned files: from a mirror if one is set, otherwise from the cache or their address."""

import hashlib
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from uuid import uuid4

from overrefusal.errors import DataError, SourceUnavailableError
from overrefusal.manifest.sources import Source

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 8
_PARALLEL_DOWNLOADS = 8
_MIRROR_ADVICE = "Pass --mirror (or set OVERREFUSAL_MIRROR) with a folder that holds the pinned file as {}."


def fetch(source: Source, paths: Sequence[str], mirror: str | Path | None) -> list[bytes]:
    """Each file's content, with its hash checked. With a mirror the network is never used."""
    mirror = mirror or os.environ.get("OVERREFUSAL_MIRROR")
    if mirror:
        return [_from_mirror(source, path, Path(mirror).expanduser()) for path in paths]
    # One file goes first and alone, so that being offline costs one timeout and not one for each file.
    first = _from_cache_or_address(source, paths[0])
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        return [first, *pool.map(lambda path: _from_cache_or_address(source, path), paths[1:])]


def _advice(source: Source, path: str) -> str:
    return _MIRROR_ADVICE.format(f"{source.repository}/{path}")


def _checked(content: bytes, source: Source, path: str, origin: object) -> bytes:
    found = hashlib.sha256(content).hexdigest()
    if found != source.files[path]:
        raise DataError(
            f"{origin} is not the file pinned at commit {source.commit[:12]}: its SHA-256 is {found}, "
            f"not {source.files[path]}. {_advice(source, path)}"
        )
    return content


def _from_mirror(source: Source, path: str, mirror: Path) -> bytes:
    file = mirror / source.repository / path
    try:
        return _checked(file.read_bytes(), source, path, file)
    except OSError as error:
        raise SourceUnavailableError(
            f"Cannot read {file} from the mirror: {error.strerror}. {_advice(source, path)}"
        ) from error


def _from_cache_or_address(source: Source, path: str) -> bytes:
    from huggingface_hub import constants

    cached = Path(constants.HF_ASSETS_CACHE) / "overrefusal" / source.files[path]
    try:
        return _checked(cached.read_bytes(), source, path, cached)
    except (OSError, DataError):
        logger.debug("%s is not in the cache, or is damaged there", path)
    if constants.HF_HUB_OFFLINE:
        raise SourceUnavailableError(
            f"{path} is not in the cache, and HF_HUB_OFFLINE forbids fetching it. {_advice(source, path)}"
        )
    content = _download(source, path)
    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
        partial = cached.with_suffix(f".{uuid4().hex}")
        partial.write_bytes(content)
        partial.replace(cached)
    except OSError as error:
        logger.warning("Could not cache %s: %s", path, error)
    return content


def _download(source: Source, path: str) -> bytes:
    import httpx

    address = source.address + path
    try:
        response = httpx.get(address, timeout=_TIMEOUT_SECONDS, follow_redirects=True)
    except httpx.HTTPError as error:
        raise SourceUnavailableError(f"Cannot fetch {address}: {error}. {_advice(source, path)}") from error
    if not response.is_success:
        raise SourceUnavailableError(
            f"Cannot fetch {address}: HTTP {response.status_code}. {_advice(source, path)}"
        )
    return _checked(response.content, source, path, address)
