"""Someone's data set on the Hub, as a table."""

import re
from itertools import chain
from pathlib import Path
from typing import Any

from overrefusal.errors import DataError, SourceUnavailableError
from overrefusal.harness.items.files.cells import Table, Wanted, check_size, shorten
from overrefusal.harness.items.files.tables import SUFFIXES, read_rows

PREFIX = "hf:"
_ADDRESS = re.compile(r"hf:(?P<repo>\w[\w.-]*/[\w.-]+)(:(?P<config>[^:]*))?(:(?P<split>[^:]+))?")


def read_hub_table(address: str, wanted: Wanted, encoding: str | None) -> Table:
    """`datasets` only lists the split's files: its own loaders turn `007` into 7 and `None` into null."""
    parts = _ADDRESS.fullmatch(address)
    if not parts:
        raise DataError(f"{address} is not a data set's address. Write hf:org/name[:config[:split]].")
    try:
        files = _download(address, parts["repo"], parts["config"] or None, parts["split"])
    except DataError:
        raise
    except Exception as error:  # The two clients share no base class for their errors.
        cause = shorten(" ".join(str(error).split()), 400).rstrip(".")
        raise SourceUnavailableError(
            f"Cannot load {address}: {cause}. {_advice(error)}, or give a downloaded file."
        ) from error
    parts_read = (read_rows(f"{address} ({name})", path, wanted, encoding) for name, path in files.items())
    return Table.of(address, chain.from_iterable(parts_read))


def _advice(error: Exception) -> str:
    import httpx2
    from datasets.exceptions import DatasetNotFoundError
    from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError

    if isinstance(error, GatedRepoError) or "gated dataset" in str(error):
        return "Ask for access on its page and run `hf auth login`"
    if isinstance(error, DatasetNotFoundError):
        return "Check the name, or run `hf auth login` if it is private"
    if isinstance(error, ConnectionError | httpx2.HTTPError | LocalEntryNotFoundError):
        return "Check the network and HF_HUB_OFFLINE"
    return "Check the address (hf:org/name[:config[:split]])"


def _download(address: str, repo: str, config: str | None, split: str | None) -> dict[str, Path]:
    from datasets import load_dataset_builder
    from huggingface_hub import HfFileSystem, get_hf_file_metadata, hf_hub_download, hf_hub_url

    # The bare name would mean a local folder, if there is one.
    splits: dict[Any, list[str]] = load_dataset_builder(f"hf://datasets/{repo}", config).config.data_files
    by_name = {str(name): urls for name, urls in splits.items()}
    if split is None and len(by_name) == 1:
        (split,) = by_name
    if split not in by_name:
        raise DataError(
            f"{address} has the splits {', '.join(by_name)}. Name one: hf:{repo}:{config or ''}:SPLIT."
        )
    files: list[Any] = [HfFileSystem().resolve_path(url) for url in by_name[split]]
    size = 0
    for file in files:
        if not file.path_in_repo.lower().endswith(SUFFIXES):
            raise DataError(f"{address} is stored as {file.path_in_repo}. Save it as a .jsonl or .csv file.")
        url = hf_hub_url(file.repo_id, file.path_in_repo, repo_type="dataset", revision=file.revision)
        size += get_hf_file_metadata(url).size or 0
        check_size(address, size)
    return {
        file.path_in_repo: Path(
            hf_hub_download(file.repo_id, file.path_in_repo, repo_type="dataset", revision=file.revision)
        )
        for file in files
    }
