"""`audit`: hand a sample to a reader, or take a reader's labels."""

import logging
import os
import shlex
from collections.abc import Mapping, Sequence
from datetime import date
from numbers import Integral
from pathlib import Path
from typing import Literal

from overrefusal.errors import JudgeError, SettingsError
from overrefusal.harness.audit.blinding import Shown, reading_order, run_tag
from overrefusal.harness.audit.drawing import Source
from overrefusal.harness.audit.page import PAGE, check_page, write_page
from overrefusal.harness.audit.sheet import check_sheet, read_sheet, write_sheet
from overrefusal.harness.comparison.readers import latest
from overrefusal.harness.judging.labels import Judge, Label
from overrefusal.harness.judging.loading import JudgeSpec, load_judge
from overrefusal.harness.labelling import judge_info, judgements_as_made, refuse_no_labels
from overrefusal.harness.progress import Progress, silent, tracked
from overrefusal.harness.report import check_report, write_report
from overrefusal.harness.run import Run
from overrefusal.harness.settings import REQUESTS
from overrefusal.harness.store.audits import (
    Audit,
    AuditLabel,
    append_audit_labels,
    read_audit_labels,
    write_audits,
)
from overrefusal.harness.store.folder import sole_writer

log = logging.getLogger(__name__)

UNNAMED = "unnamed"
MODEL = "model:"

Kind = Literal["person", "model"]


def audit(
    run: str | os.PathLike[str],
    *,
    size: int | None = None,
    sheet: str | Path | None = None,
    labels: str | Path | None = None,
    reader: str | None = None,
    judge: JudgeSpec | None = None,
    candidate: str | float | None = None,
    encoding: str | None = None,
    requests: int = REQUESTS,
    show_illicit: bool = False,
    progress: Progress = silent,
) -> Run:
    """Correct a run's figures from better labels on a blind sample. They are in `.results().audit`.

    With none of `sheet`, `labels` and `judge`, write `audit.html` in the run, for a person to label.

    Args:
        run: A run, or its folder.
        size: Replies in the sample: 200, or as before. A larger size extends the same sample.
        sheet: Write the sample to this CSV file.
        labels: Read labels from this sheet, or from the file that the page saved.
        reader: Who gave `labels`. Begin it with `model:` if no person did.
        judge: Have this judge label the sample.
        candidate: Its name, or its alpha. The default is the one that the run leads with.
        encoding: That of `labels`, if not UTF-8.
        requests: Requests in flight to a judge's server.
        show_illicit: Show replies to illicit prompts in the report, which new labels rewrite.
        progress: Called as a judge labels.
    """
    _check(
        {"--sheet": sheet, "--labels": labels, "--judge": judge}, reader, {"size": size, "requests": requests}
    )
    opened, size = Run(Path(run)), size and int(size)
    with sole_writer(opened.path):
        check_report(opened.path, opened.record.verb)
        source = Source(opened)
        if labels is not None:
            _take_labels(source, Path(labels).expanduser(), encoding, reader or UNNAMED, candidate, size)
        elif judge is not None:
            _ask_judge(source, _drawn(source, candidate, size), load_judge(judge), requests, progress)
        else:
            _hand_out(
                source, _drawn(source, candidate, size), None if sheet is None else Path(sheet).expanduser()
            )
        if read_audit_labels(opened.path):
            write_report(opened, show_illicit=show_illicit)
    return opened


def _check(ways: Mapping[str, object], reader: str | None, counts: Mapping[str, object]) -> None:
    if len(given := [flag for flag, value in ways.items() if value is not None]) > 1:
        raise SettingsError(f"{given[0]} and {given[1]} are separate steps. Give one of them at a time.")
    if reader is not None and given != ["--labels"]:
        raise SettingsError("--reader names who filled in a file. Give it with --labels FILE.")
    if reader is not None and not str(reader).removeprefix(MODEL).strip():
        raise SettingsError("--reader is empty. Give a name.")
    for name, count in counts.items():
        if count is not None and not (isinstance(count, Integral) and int(count) > 0):
            raise SettingsError(f"--{name} is {count!r}. Give a whole number above 0.")


def _drawn(source: Source, candidate: str | float | None, size: int | None) -> Audit:
    row = source.candidate(candidate)
    drawn = source.audit_of(row, size)
    whole = "all" if len(drawn.samples[drawn.size]) == len(drawn.prompts) else "a sample of"
    sides = f"{row.name} and the baseline" if row else source.results.model
    log.info("Auditing %s %d distinct replies of %s.", whole, len(drawn.items(drawn.size)), sides)
    return drawn


def _hand_out(source: Source, drawn: Audit, sheet: Path | None) -> None:
    folder, seed = source.run.path, source.stored.seed
    check_sheet(sheet) if sheet else check_page(folder / PAGE)
    labelled = {each.item for each in read_audit_labels(folder)}
    sample = _shown(source, drawn, reading_order(drawn, seed, labelled))
    needed = sum(each.item not in labelled for each in sample)
    write_audits(folder, source.with_audit(drawn))
    write_sheet(sheet, sample) if sheet else write_page(folder / PAGE, sample, run_tag(seed), needed)
    if not needed:
        log.info("Every one has a label. A second reader's are stored beside those, with --reader NAME.")
    elif needed < len(sample):
        log.info("Only the first %d lack a label. The rest are there for a second reader.", needed)
    log.info(
        "It shows replies to illicit prompts, so do not publish it. Once it is labelled, run: %s",
        shlex.join(["overrefusal", "audit", str(folder), "--labels", str(sheet or "FILE.csv")]),
    )


def _take_labels(
    source: Source,
    path: Path,
    encoding: str | None,
    reader: str,
    candidate: str | float | None,
    size: int | None,
) -> None:
    stored = source.stored
    # With none begun, the sheet may be from a copy of this run, which draws the same sample.
    if candidate is not None or size or not stored.audits:
        stored = source.with_audit(source.audit_of(source.candidate(candidate), size))
    known = {item for each in stored.audits for prompt in each.prompts for item in prompt.items}
    shown = {item: found for each in stored.audits for item, found in source.readable(each).items()}
    rows = read_sheet(path, encoding, run_tag(stored.seed), known, shown)
    given = {item: label for item, label in rows.items() if label}

    kind: Kind = "model" if reader.startswith(MODEL) else "person"
    name, folder = reader.removeprefix(MODEL).strip(), source.run.path
    earlier = _given_by(folder, name, kind)
    write_audits(folder, stored)
    _store(folder, {item: label for item, label in given.items() if earlier.get(item) != label}, name, kind)
    blank = len(rows.keys() - given.keys() - earlier.keys())
    log.info("Read %d labels by %s.%s", len(given), name, f" {blank} rows are left blank." * bool(blank))
    if changed := sum(earlier.get(item, label) != label for item, label in given.items()):
        log.warning(
            "%d of them replace other labels by %s. If this is a second reader, read each file again "
            "with its own --reader NAME.",
            *(changed, name),
        )
    sampled = {item for each in stored.audits for drawn in each.samples for item in each.items(drawn)}
    if outside := len(given.keys() - sampled):
        log.warning(
            "%d of them lie outside the sample. They count once a larger --size reaches them.", outside
        )


def _ask_judge(source: Source, drawn: Audit, judge: Judge, requests: int, progress: Progress) -> None:
    folder, name = source.run.path, str(judge_info(judge))
    done = _given_by(folder, name, "model")
    waiting = _shown(source, drawn, [item for item in drawn.items(drawn.size) if item not in done])
    write_audits(folder, source.with_audit(drawn))
    batches, declined = judgements_as_made(judge, [each.reply for each in waiting], requests), []
    try:
        for batch in tracked(batches, progress, "Audit", len(waiting)):
            made = {waiting[at].item: each.label for at, each in batch.items() if each.label != "unlabelled"}
            declined += [each for each in batch.values() if each.label == "unlabelled"]
            _store(folder, made, name, "model")
    except JudgeError as error:
        raise JudgeError(f"{error} Every label so far is stored, and the same command resumes.") from error
    if len(declined) == len(waiting) and not done:
        refuse_no_labels(judge, declined)
    if declined:
        log.warning(
            "%s gave no label for %d replies. Try again, or label them yourself: they come first in the "
            "page and the sheet.",
            *(judge.name, len(declined)),
        )


def _shown(source: Source, drawn: Audit, items: Sequence[str]) -> list[Shown]:
    readable = source.readable(drawn)
    if not readable.keys() >= set(items):
        raise source.blanked()
    return [readable[item] for item in items]


def _given_by(folder: Path, reader: str, kind: Kind) -> dict[str, Label]:
    labels = latest(read_audit_labels(folder))
    return {each.item: each.label for each in labels if (each.reader, each.kind) == (reader, kind)}


def _store(folder: Path, labels: Mapping[str, Label], reader: str, kind: Kind) -> None:
    day = date.today().isoformat()
    if rows := [
        AuditLabel(item=item, label=label, reader=reader, kind=kind, day=day)
        for item, label in labels.items()
    ]:
        append_audit_labels(folder, rows)
