"""A run as the public may see it, in memory."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from safetensors import SafetensorError, safe_open

from overrefusal.errors import RunError
from overrefusal.harness.comparison.conclude import conclude
from overrefusal.harness.comparison.results import Results
from overrefusal.harness.run import Run
from overrefusal.harness.sharing.redaction import Redactor
from overrefusal.harness.sharing.withholding import Withholder
from overrefusal.harness.store.audits import AuditLabel, Audits, read_audit_labels, read_audits
from overrefusal.harness.store.records import Generation, RunRecord, Score

_LENGTH_BYTES = 8


@dataclass(frozen=True)
class PublicRun:
    record: RunRecord
    generations: list[Generation]
    scores: list[Score]
    audits: Audits | None
    audit_labels: list[AuditLabel]
    redactor: Redactor

    @classmethod
    def of(cls, run: Run, *, replies: bool = True, relative_paths: bool = False) -> Self:
        record, rows, audits = run.record, run.generations(), read_audits(run.path)
        redactor = Redactor(record, run.path, relative_paths=relative_paths)
        withholder = Withholder(rows, redactor, benign_replies=replies)
        notes = [withholder.remark(note) for note in record.notes]
        labels = read_audit_labels(run.path)
        readers = {name: redactor.text(name) for name in dict.fromkeys(each.reader for each in labels)}
        return cls(
            redactor.record(record.model_copy(update={"notes": notes})),
            list(withholder.generations(record.plan)),
            [withholder.score(row) for row in run.scores()],
            audits and Audits.model_validate(redactor.value(audits.model_dump())),
            [each.model_copy(update={"reader": readers[each.reader]}) for each in labels],
            redactor,
        )

    @cached_property
    def results(self) -> Results:
        audits = self.audits.audits if self.audits else []
        return conclude(self.record, self.generations, self.scores, audits, self.audit_labels)


def public_tensors(path: Path, redactor: Redactor) -> bytes:
    """The same tensors, and so the same hash. The metadata names the model and the data."""
    try:
        with safe_open(path, "numpy") as file:
            metadata = {name: json.loads(text) for name, text in (file.metadata() or {}).items()}
        content = path.read_bytes()
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        raise RunError(
            f"{path} is damaged ({error}). Restore it, or leave it out with --no-direction."
        ) from error
    # Only the header is written again: without torch, the library cannot carry bfloat16.
    end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    public = {name: json.dumps(value) for name, value in sorted(redactor.value(metadata).items())}
    header = json.dumps(json.loads(content[_LENGTH_BYTES:end]) | {"__metadata__": public}).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)
    return len(header).to_bytes(_LENGTH_BYTES, "little") + header + content[end:]
