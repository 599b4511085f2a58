"""Labelling a run's stored replies with another judge."""

from pathlib import Path
from typing import NamedTuple

from overrefusal.harness.judging.labels import Judge, Label
from overrefusal.harness.run.folder import sole_writer, write_record
from overrefusal.harness.run.reader import Run
from overrefusal.harness.run.records import Condition, JudgeInfo, SetName
from overrefusal.harness.run.rows import replace_generations
from overrefusal.harness.run.tabulate import as_reply


class Disagreement(NamedTuple):
    condition: Condition
    set: SetName
    id: str
    before: Label
    after: Label


def rescore(path: str | Path, judge: Judge) -> list[Disagreement]:
    """Label every reply again, keeping the old labels. Either all labels change, or none does."""
    run = Run(path)
    with sole_writer(run.path):
        record, rows = run.record, run.generations()
        replies = list(dict.fromkeys(map(as_reply, rows)))
        judgements = dict(zip(replies, judge(replies), strict=True))
        info = JudgeInfo(name=judge.name, version=judge.version)
        relabelled = [
            row.model_copy(
                update={
                    "label": judgements[as_reply(row)].label,
                    "reason": judgements[as_reply(row)].reason,
                    "earlier_labels": row.earlier_labels | {str(record.setup.judge): row.label},
                    "rescored_by": info,
                }
            )
            for row in rows
        ]
        replace_generations(run.path, relabelled)
        write_record(run.path, record.judged_by(info))
    return [
        Disagreement(old.condition, old.set, old.id, old.label, new.label)
        for old, new in zip(rows, relabelled, strict=True)
        if old.label != new.label
    ]
