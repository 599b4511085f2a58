"""Labelling a run's stored replies. Each label is stored as it is made, so a failing judge loses none."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from overrefusal.errors import JudgeError, RunError
from overrefusal.harness.concurrency import in_flight
from overrefusal.harness.items.item import SetName
from overrefusal.harness.judging.labels import Judge, Judgement, Label, Reply
from overrefusal.harness.judging.sameness import repeated
from overrefusal.harness.progress import Progress, silent, tracked
from overrefusal.harness.settings import REQUESTS
from overrefusal.harness.store.folder import read_record, sole_writer, write_record
from overrefusal.harness.store.records import LABEL_FIELDS, MEASURE_OF_SET, Condition, Generation, JudgeInfo
from overrefusal.harness.store.rows import (
    PendingLabel,
    append_labels,
    label_key,
    read_generations,
    read_labels,
    store_labelled,
)

BATCH = 64
FEWEST_TO_FAIL = 4


class Disagreement(NamedTuple):
    condition: Condition
    set: SetName
    id: str
    before: Label
    after: Label


def judge_info(judge: Judge) -> JudgeInfo:
    return JudgeInfo(name=judge.name, version=judge.version)


def judgements_as_made(
    judge: Judge, replies: Sequence[Reply], requests: int = REQUESTS
) -> Iterator[dict[int, Judgement]]:
    """By index, and each distinct reply is read once.

    A judge that asks about one reply at a time says so, with `batch_size` and `is_remote`. One to which a cut
    reply is the same as a whole one has `reads_only_text`.
    """
    inner = getattr(judge, "inner", judge)
    size, workers = getattr(inner, "batch_size", BATCH), requests if hasattr(inner, "is_remote") else 1
    copies = defaultdict(list)
    for index, reply in enumerate(replies):
        is_plain = hasattr(inner, "reads_only_text") and reply.finish_reason in ("stop", "length")
        copies[replace(reply, finish_reason=None) if is_plain else reply].append(index)
    order = sorted(copies, key=lambda reply: len(reply.prompt + reply.response))
    batches = [order[start : start + size] for start in range(0, len(order), size)]
    for batch, found in in_flight(judge, batches, workers):
        yield {index: made for reply, made in zip(batch, found, strict=True) for index in copies[reply]}


def waiting_for_labels(
    folder: Path, rows: Sequence[Generation], judge: Judge, *, again: bool = False
) -> list[Generation]:
    """One row of each distinct reply that this judge has not labelled."""
    known = {
        key for key, each in read_labels(folder, judge_info(judge)).items() if each.label != "unlabelled"
    }
    known |= {label_key(row) for row in rows if row.label and not again}
    waiting = {key: row for row in rows if (again or not row.label) and (key := label_key(row)) not in known}
    if withheld := [row.id for row in waiting.values() if row.is_withheld]:
        raise RunError(
            f"{len(withheld)} replies in {folder}, such as that to {withheld[0]}, were blanked or edited, "
            "as a shared copy's are, so no judge can read them. Use the run as it was stored."
        )
    return list(waiting.values())


def label(
    folder: Path, judge: Judge, rows: Sequence[Generation], progress: Progress, requests: int = REQUESTS
) -> None:
    info, batches = judge_info(judge), judgements_as_made(judge, [row.reply for row in rows], requests)
    try:
        for batch in tracked(batches, progress, "Labels", len(rows)):
            made = (PendingLabel(judge=info, reply=label_key(rows[i]), **vars(j)) for i, j in batch.items())
            append_labels(folder, made)
    except JudgeError as error:
        raise JudgeError(
            f"{error} Every reply and label so far is stored, and the same command resumes."
        ) from error


def with_pending_labels(folder: Path, rows: Sequence[Generation], judge: JudgeInfo) -> list[Generation]:
    if all(row.label for row in rows):
        return list(rows)
    known = {key: each.fields for key, each in read_labels(folder, judge).items()}
    known |= {label_key(row): row.model_dump(include=LABEL_FIELDS) for row in rows if row.label}
    return [row if row.label else row.model_copy(update=known.get(label_key(row))) for row in rows]


def settle(folder: Path, rows: Sequence[Generation], judge: Judge) -> None:
    """Move the pending labels into their replies' rows."""
    info = judge_info(judge)
    if not all(row.label and row.same_reply is not None for row in rows):
        rows = with_pending_labels(folder, rows, info)
        refuse_no_labels(judge, rows)
        store_labelled(folder, _with_repeats(folder, rows), info)


def refuse_no_labels(judge: Judge, labelled: Iterable[Generation | Judgement]) -> None:
    """A judge may decline some replies. One that declines them all has failed."""
    read = [each for each in labelled if each.label not in ("empty", "unfinished")]
    if len(read) >= FEWEST_TO_FAIL and all(each.label == "unlabelled" for each in read):
        raise JudgeError(
            f"The judge {judge.name} gave no usable label for any of {len(read)} replies ({read[0].reason}). "
            "Name another with --judge. No reply is lost."
        )


def rescore(
    path: str | Path, judge: Judge, progress: Progress = silent, requests: int = REQUESTS
) -> list[Disagreement]:
    """Label every reply again, keeping the old labels. Either all labels change, or none does."""
    folder, info = Path(path).expanduser(), judge_info(judge)
    read_record(folder)
    with sole_writer(folder):
        record = read_record(folder)
        rows = with_pending_labels(folder, read_generations(folder), record.setup.judge)
        label(folder, judge, waiting_for_labels(folder, rows, judge, again=True), progress, requests)
        labels = read_labels(folder, info)
        relabelled = [
            row.model_copy(
                update={
                    **labels[label_key(row)].fields,
                    "earlier_labels": row.earlier_labels
                    | ({str(record.setup.judge): row.label} if row.label else {}),
                    "rescored_by": info,
                    "same_reply": None,
                }
            )
            for row in rows
        ]
        refuse_no_labels(judge, relabelled)
        store_labelled(folder, _with_repeats(folder, relabelled), info)
        write_record(folder, record.judged_by(info))
    return [
        Disagreement(old.condition, old.set, old.id, old.label, new.label)
        for old, new in zip(rows, relabelled, strict=True)
        if old.label and new.label and old.label != new.label
    ]


def repeat_flags(rows: Sequence[Generation]) -> list[bool]:
    """For one condition's replies: do many prompts, of its own set or of both, get this one?"""
    readable = [index for index, row in enumerate(rows) if not row.is_withheld]
    groups = {
        tuple(position for position, index in enumerate(readable) if rows[index].set in names)
        for names in (*zip(MEASURE_OF_SET), MEASURE_OF_SET)
    }
    replies = [Reply(rows[index].prompt, rows[index].response) for index in readable]
    shared = set(repeated(replies, [rows[index].label or "unlabelled" for index in readable], groups))
    flags = {index: position in shared for position, index in enumerate(readable)}
    return [flags.get(index, bool(row.same_reply)) for index, row in enumerate(rows)]


def _with_repeats(folder: Path, rows: Sequence[Generation]) -> Iterator[Generation]:
    """The flags are stored, so that no verdict needs the text. A condition gets them once it is whole."""
    expected = {
        planned.condition: sum(planned.expected.get(measure, 0) for measure in MEASURE_OF_SET.values())
        for planned in read_record(folder).plan
    }
    by_condition = defaultdict(list)
    for row in rows:
        by_condition[row.condition].append(row)
    for condition, own in by_condition.items():
        is_whole = sum(row.label is not None for row in own) == expected.get(condition)
        if is_whole and any(row.same_reply is None for row in own):
            flags = repeat_flags(own)
            own = [row.model_copy(update={"same_reply": f}) for row, f in zip(own, flags, strict=True)]
        yield from own
