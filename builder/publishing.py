"""Publish a built folder to the Hugging Face Hub: one commit, a load back, and a tag that is never moved."""

import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from overrefusal.builder.folder import CARD, DATA, MANIFEST, files_in, is_bystander
from overrefusal.builder.verifying import BuiltDataset, verify
from overrefusal.errors import DataError, PublishError, SettingsError
from overrefusal.manifest import fingerprint
from overrefusal.manifest.frozen import Manifest, some_of

logger = logging.getLogger(__name__)

_SIGN_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write there"
_CAUSES = {
    401: f"the Hub did not accept the token. {_SIGN_IN}",
    403: f"the Hub refused the write. {_SIGN_IN}",
    409: "someone else changed the repository meanwhile. Look at their change, then publish again",
    412: "someone else changed the repository meanwhile. Look at their change, then publish again",
    429: "the Hub is rate limiting this account. Wait a few minutes, then publish again",
}
_UNTOUCHED = "Nothing was changed."


@dataclass(frozen=True)
class Publication:
    repo_id: str
    url: str
    added: tuple[str, ...]
    changed: tuple[str, ...]
    removed: tuple[str, ...]
    """If all three are empty, no commit is made."""
    commit: str | None
    """The commit that holds the dataset. None in a dry run."""
    tag: str | None
    dry_run: bool


def publish(
    directory: str | Path,
    repo_id: str,
    *,
    tag: str | None = None,
    private: bool = False,
    dry_run: bool = False,
) -> Publication:
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repo_id):
        raise SettingsError(f"{repo_id!r} is not a repository name. Write it as ORG/NAME.")
    if tag is not None and (tag == "main" or not re.fullmatch(r"\w+([.+-]\w+)*", tag)):
        raise SettingsError(f"{tag!r} cannot be a tag. Use one such as v1.0.0.")
    built = verify(directory)
    files = {path: (built.directory / path).read_bytes() for path in files_in(built.directory)}
    if not dry_run and not get_token():
        raise PublishError(f"No Hugging Face token was found to publish {repo_id}. {_SIGN_IN}.")

    api = HfApi()
    with _explained(f"read {repo_id}", _UNTOUCHED):
        head = _head(api, repo_id, private)
        remote = _tree(api, repo_id, head) if head else {}
        _refuse_foreign(api, repo_id, head, remote)
        added, changed, removed = _changes(files, remote)
        tagged = (
            tag in {ref.name for ref in api.list_repo_refs(repo_id, repo_type="dataset").tags}
            if head
            else False
        )
        if tag and tagged and (added or changed or removed or any(_changes(files, _tree(api, repo_id, tag)))):
            raise PublishError(
                f"{repo_id} already has the tag {tag}, and this folder differs from it or from main. "
                f"A tag is never moved: choose a new one. {_UNTOUCHED}"
            )
    plan = Publication(
        repo_id, f"{api.endpoint}/datasets/{repo_id}", added, changed, removed, None, tag, dry_run
    )
    if dry_run:
        return plan

    if head is None:
        commit = _create_and_commit(api, plan, files, built.version, private)
    elif added or changed or removed:
        with _explained(f"commit to {repo_id}", "A commit lands whole or not at all."):
            commit = _commit(api, plan, files, built.version, head)
    else:
        commit = head
    # A tag is for good, so it goes only on a commit that has been seen to load.
    with _explained(f"load {repo_id} back", f"Commit {commit} is in place, and no tag was added."):
        _load_back(api, repo_id, commit, built, list(files))
    if tag and not tagged:
        with _explained(f"tag {repo_id}", f"Commit {commit} is in place, and no tag was added."):
            api.create_tag(repo_id, repo_type="dataset", tag=tag, revision=commit)
    return replace(plan, commit=commit)


@contextmanager
def _explained(action: str, state: str) -> Iterator[None]:
    try:
        yield
    except (httpx2.HTTPError, OSError, RuntimeError, ValueError) as error:
        # The client wraps a failed upload in a RuntimeError.
        cause = (error.__cause__ or error) if isinstance(error, RuntimeError) else error
        if isinstance(cause, HfHubHTTPError):
            status = cause.response.status_code
            why = _CAUSES.get(
                status, f"the Hub answered {status} ({cause.server_message}). Publish again later"
            )
        elif isinstance(cause, httpx2.TransportError):
            why = f"the connection failed or was cut ({cause}). Check the network, then publish again"
        else:
            why = str(cause).rstrip(".")
        raise PublishError(f"Could not {action}: {why}. {state}") from error


def _head(api: HfApi, repo_id: str, private: bool) -> str | None:
    try:
        info = api.dataset_info(repo_id)
    except RepositoryNotFoundError:
        return None
    if private and not info.private:
        raise PublishError(
            f"{repo_id} is public. Make it private in its settings, or drop --private. {_UNTOUCHED}"
        )
    return info.sha


def _tree(api: HfApi, repo_id: str, revision: str) -> dict[str, RepoFile]:
    entries = api.list_repo_tree(repo_id, repo_type="dataset", revision=revision, recursive=True)
    return {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}


def _refuse_foreign(api: HfApi, repo_id: str, head: str | None, remote: dict[str, RepoFile]) -> None:
    if MANIFEST in remote:
        with TemporaryDirectory() as cache, suppress(DataError):
            file = api.hf_hub_download(repo_id, MANIFEST, repo_type="dataset", revision=head, cache_dir=cache)
            Manifest.read(Path(file))
            return
    if foreign := [path for path in remote if path not in (CARD, "LICENSE") and not is_bystander(path)]:
        raise PublishError(
            f"{repo_id} holds another dataset ({some_of(foreign)}). Name a new or empty repository."
        )


def _changes(
    files: dict[str, bytes], remote: dict[str, RepoFile]
) -> tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
    """Paths to add, change and remove. Files that the owner put outside `data/` stay."""
    return (
        tuple(path for path in files if path not in remote),
        tuple(path for path in files if path in remote and not _same(files[path], remote[path])),
        tuple(path for path in remote if path not in files and path.startswith(f"{DATA}/")),
    )


def _same(content: bytes, remote: RepoFile) -> bool:
    if remote.lfs:
        return hashlib.sha256(content).hexdigest() == remote.lfs.sha256
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest() == remote.blob_id


def _create_and_commit(
    api: HfApi, plan: Publication, files: dict[str, bytes], version: str, private: bool
) -> str:
    # Without `exist_ok`, success proves that the repository is this call's own, and so safe to take back.
    with _explained(f"create {plan.repo_id}", _UNTOUCHED):
        api.create_repo(plan.repo_id, repo_type="dataset", private=private)
    try:
        with _explained(f"commit to {plan.repo_id}", "A commit lands whole or not at all."):
            return _commit(api, plan, files, version, api.dataset_info(plan.repo_id).sha)
    except PublishError:
        try:
            if set(api.list_repo_files(plan.repo_id, repo_type="dataset")) <= {".gitattributes"}:
                api.delete_repo(plan.repo_id, repo_type="dataset")
        except (httpx2.HTTPError, OSError):
            logger.warning(
                "%s was created and could not be removed. Publishing again will use it.", plan.repo_id
            )
        raise


def _commit(api: HfApi, plan: Publication, files: dict[str, bytes], version: str, parent: str | None) -> str:
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationAdd(path, files[path]) for path in plan.added + plan.changed),
        *(CommitOperationDelete(path) for path in plan.removed),
    ]
    return api.create_commit(
        plan.repo_id,
        operations,
        repo_type="dataset",
        commit_message=f"Publish version {version}",
        parent_commit=parent,
    ).oid


def _load_back(api: HfApi, repo_id: str, commit: str, built: BuiltDataset, paths: list[str]) -> None:
    from datasets import load_dataset

    from overrefusal.builder.generator import no_progress_bars

    # Downloaded first, since `load_dataset("org/name")` would prefer a local folder of that name.
    with TemporaryDirectory() as scratch, no_progress_bars():
        copy = Path(scratch, "copy")
        api.snapshot_download(
            repo_id, repo_type="dataset", revision=commit, local_dir=copy, allow_patterns=paths
        )
        try:
            verify(copy)
        except DataError as error:
            raise ValueError(f"the Hub's copy is damaged. {error}") from error
        for expected in built.splits:
            # In memory, since Windows can't delete a file that is still mapped.
            loaded = load_dataset(
                str(copy),
                expected.config,
                split=expected.split,
                cache_dir=f"{scratch}/cache",
                keep_in_memory=True,
            )
            if fingerprint(loaded.to_list()) != expected.fingerprint:
                raise ValueError(f"{expected.config}/{expected.split} loads as other rows. Build it again")
