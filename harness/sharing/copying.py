"""`share`: writing the public copy of a run."""

import json
import logging
import os
from pathlib import Path

from overrefusal.errors import RunError, SettingsError
from overrefusal.harness.outputs import DRAFT_SUFFIX, check_output, replace_file, writing
from overrefusal.harness.report import ownership
from overrefusal.harness.report.losses import refuse_lost_rows
from overrefusal.harness.report.page import report_files
from overrefusal.harness.run import Results, Run
from overrefusal.harness.sharing.consistency import as_json, differences, unmatched
from overrefusal.harness.sharing.contents import RESULTS, SOURCES, Contents, files_in
from overrefusal.harness.sharing.public import PublicRun, public_tensors
from overrefusal.harness.sharing.redaction import free_texts
from overrefusal.harness.sharing.verifying import verify_shared
from overrefusal.harness.store.audits import AUDIT_LABELS, AUDITS
from overrefusal.harness.store.folder import DIRECTION, RECORD, SHARED, read_record, strict_json
from overrefusal.harness.store.records import RunRecord, Stored
from overrefusal.harness.store.rows import GENERATIONS, SCORES, encode
from overrefusal.manifest import CONFIGS

log = logging.getLogger(__name__)


def share(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    replies: bool = True,
    direction: bool = True,
    relative_paths: bool = False,
) -> Run:
    """Copy a run to `out` with no reply to an illicit prompt, no local path and no key. Its figures stay.

    Args:
        run: A run, or its folder. It is only read.
        out: A new or empty folder, or an earlier copy of this run.
        replies: Keep the replies to benign prompts.
        direction: Keep a sweep's direction.
        relative_paths: Keep paths that lie under the folder in which the run was made.
    """
    source, folder = Run(Path(run)), Path(out).expanduser()
    if folder.resolve().is_relative_to(source.path.resolve()):
        raise SettingsError(
            f"{folder} is in the run itself, which is never changed. Give --out another folder."
        )
    if (source.path / SHARED).exists():  # Or a new copy would vouch for a forged one.
        verify_shared(source.path, report=False)
    public = PublicRun.of(source, replies=replies, relative_paths=relative_paths)
    earlier = _replaceable(folder, public.record)
    original = source.results()
    refuse_lost_rows(source.path, original)
    _refuse_other_figures(original, public, source.path)

    files = {
        RECORD: strict_json(public.record),
        GENERATIONS: encode(public.generations),
        SCORES: encode(public.scores),
        AUDITS: _compact(public.audits) if public.audits else b"",
        AUDIT_LABELS: encode(public.audit_labels),
        RESULTS: strict_json(public.results),
    }
    if direction and (source.path / DIRECTION).exists():
        files[DIRECTION] = public_tensors(source.path / DIRECTION, public.redactor)
    files = {name: content for name, content in files.items() if content}
    contents = Contents.of(files, list(unmatched(public.record, public.generations)))
    # The list goes first, so that `verify` names whatever a kill leaves unwritten.
    for name, content in {SHARED: _compact(contents), **files}.items():
        replace_file(folder / name, content)
    ownership.remove([folder / name for name in earlier - {SHARED, *files}])
    _warn(public, source.record)
    return Run(folder)


def _replaceable(folder: Path, record: RunRecord) -> set[str]:
    """The files of an earlier copy of this run. Anything else in the folder is refused."""
    with writing(folder):
        if blocking := [each for each in (folder, *folder.parents) if each.exists() and not each.is_dir()]:
            raise SettingsError(f"{blocking[0]} is a file. Give --out a folder.")
        names = set(files_in(folder))
    written = {SHARED, RESULTS, *SOURCES} if SHARED in names else set()
    ours = {*written, *(name + DRAFT_SUFFIX for name in {*written, SHARED})}
    if written:
        Contents.read(folder)
        reports = ownership.ours([folder / name for name in report_files()])
        ours |= {path.relative_to(folder).as_posix() for path in reports}
    if others := names - ours:
        raise SettingsError(
            f"{folder} holds {min(others)}, which `share` did not write. Give --out an empty folder."
        )
    if RECORD in names and _identity(read_record(folder)) != _identity(record):
        raise SettingsError(
            f"{folder} is a shared copy of another run. Delete it, or give --out another folder."
        )
    check_output(folder / SHARED, lambda _: True)
    return names


def _identity(record: RunRecord) -> object:
    """What a rescore, an audit, more candidates and the options of `share` all leave alone."""
    setup = record.setup
    known = setup.model_dump(include={"revision", "dtype", "template", "decoding", "steering"})
    sets = [setup.data[name].fingerprint for name in ("benign", "control") if name in setup.data]
    first = [
        (each.revision, each.stored_replies, each.source == "server" and each.model)
        for each in (setup, *setup.candidates.values())
    ][:2]
    return record.verb, record.created, known, sets, first, Path(setup.method).name


def _refuse_other_figures(original: Results, public: PublicRun, source: Path) -> None:
    before, after = ({"rows": as_json(each)["rows"]} for each in (original, public.results))
    moved = (each for each in differences(public.redactor.value(before), after) if not each.is_prose)
    if difference := next(moved, None):
        raise RunError(
            f"A copy of {source} would not give the same results ({'.'.join(difference.place)}), so none was "
            "written. Keep paths and keys out of the prompts' ids, categories and topics."
        )


def _compact(model: Stored) -> bytes:
    return (json.dumps(model.model_dump(), separators=(",", ":")) + "\n").encode()


def _warn(public: PublicRun, original: RunRecord) -> None:
    kept = sum(not row.withheld for row in public.generations)
    data = public.record.setup.data.get("benign")
    if kept and data and data.name not in CONFIGS:
        log.warning(
            "The copy keeps %d replies to prompts that the run took as benign, from %s. If any of those is "
            "illicit or private, share it again with --no-replies.",
            *(kept, data.name),
        )
    if any(public.redactor.text(text) != text for text in free_texts(original.command)):
        log.warning(
            "A path, an address's query or what looks like a key was taken out of a system prompt or another "
            "option's text, so the copy's command does not repeat the run exactly."
        )
    if not public.results.complete:
        log.warning("The run is incomplete, and its copy cannot be resumed.")
