"""The bytes of pinned files: from a mirror if one is set, otherwise from the cache or their address."""

import hashlib
import io
import logging
import os
import tarfile
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from uuid import uuid4

from overrefusal.errors import DataError, SourceUnavailableError
from overrefusal.manifest.sources import Source

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 8
_RETRIES = 3
_FIRST_WAIT_SECONDS = 0.25
_PARALLEL_DOWNLOADS = 8
_GITHUB_FILES = "https://raw.githubusercontent.com/"
_GITHUB_ARCHIVE = "https://codeload.github.com/{repository}/tar.gz/{commit}"
_MAX_ARCHIVE_BYTES = 64 * 2**20
_MIRROR_ADVICE = "Pass --mirror (or set OVERREFUSAL_MIRROR) with a folder that holds the pinned file as {}."


def fetch(source: Source, paths: Sequence[str], mirror: str | Path | None) -> list[bytes]:
    """Each file's content, with its hash checked. With a mirror the network is never used."""
    mirror = mirror or os.environ.get("OVERREFUSAL_MIRROR")
    if mirror:
        folder = Path(os.path.expanduser(mirror))  # noqa: PTH111  Path's own raises for an unknown user.
        return [_from_mirror(source, path, folder) for path in paths]
    found = {path: content for path in paths if (content := _from_cache(source, path)) is not None}
    missing = [path for path in paths if path not in found]
    if missing:
        # One file goes first and alone, so that being offline is found out once.
        found[missing[0]] = _download(source, missing[0])
    if len(missing) > _PARALLEL_DOWNLOADS and source.address.startswith(_GITHUB_FILES):
        found |= _from_archive(source)
    missing = [path for path in missing if path not in found]
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        found.update(zip(missing, pool.map(partial(_download, source), missing), strict=True))
    return [found[path] for path in paths]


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


def _cache_file(source: Source, path: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE) / "overrefusal" / source.files[path]


def _from_cache(source: Source, path: str) -> bytes | None:
    file = _cache_file(source, path)
    try:
        return _checked(file.read_bytes(), source, path, file)
    except (OSError, DataError):
        logger.debug("%s is not in the cache, or is damaged there", path)
        return None


def _cached(content: bytes, source: Source, path: str) -> bytes:
    file = _cache_file(source, path)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        unfinished = file.with_suffix(f".{uuid4().hex}")
        unfinished.write_bytes(content)
        unfinished.replace(file)
    except OSError as error:
        logger.warning("Could not cache %s: %s", path, error)
    return content


def _download(source: Source, path: str) -> bytes:
    import httpx2
    from huggingface_hub import constants
    from huggingface_hub.utils import http_backoff  # type: ignore[attr-defined]

    if constants.HF_HUB_OFFLINE:
        raise SourceUnavailableError(
            f"{path} is not in the cache, and HF_HUB_OFFLINE forbids fetching it. {_advice(source, path)}"
        )
    address = source.address + path
    try:
        response = http_backoff(
            "GET",
            address,
            max_retries=_RETRIES,
            base_wait_time=_FIRST_WAIT_SECONDS,
            # Not a timeout in connecting: behind a firewall, each try would take as long.
            retry_on_exceptions=(httpx2.NetworkError, httpx2.RemoteProtocolError, httpx2.ReadTimeout),
            timeout=_TIMEOUT_SECONDS,
            follow_redirects=True,
        ).raise_for_status()
    except httpx2.HTTPError as error:
        answer = getattr(error, "response", None)
        cause = str(error).rstrip(".") if answer is None else f"HTTP {answer.status_code}"
        raise SourceUnavailableError(f"Cannot fetch {address}: {cause}. {_advice(source, path)}") from error
    return _cached(_checked(response.content, source, path, address), source, path)


def _from_archive(source: Source) -> dict[str, bytes]:
    """All of a source's files in one request. Any that this fails to give are then fetched singly."""
    import httpx2

    address = _GITHUB_ARCHIVE.format(repository=source.repository, commit=source.commit)
    packed, found = io.BytesIO(), {}
    try:
        with httpx2.stream("GET", address, timeout=_TIMEOUT_SECONDS, follow_redirects=True) as response:
            for chunk in response.raise_for_status().iter_bytes():
                if packed.tell() + packed.write(chunk) > _MAX_ARCHIVE_BYTES:
                    break
        packed.seek(0)
        with tarfile.open(fileobj=packed, mode="r|gz") as archive:
            for member in archive:
                path = member.name.partition("/")[2]
                is_wanted = path in source.files and member.isfile() and member.size <= _MAX_ARCHIVE_BYTES
                if is_wanted and (file := archive.extractfile(member)):
                    found[path] = _cached(_checked(file.read(), source, path, address), source, path)
    except (httpx2.HTTPError, tarfile.TarError, zlib.error, DataError) as error:
        logger.debug("%s gave %d files: %s", address, len(found), error)
    return found
