"""A run's audits: their samples in `audit.json`, and labels in `audit-labels.jsonl`. Neither holds text."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field, TypeAdapter, ValidationError

from overrefusal.errors import RunError
from overrefusal.harness.items.item import SetName
from overrefusal.harness.judging.labels import Label
from overrefusal.harness.outputs import replace_file
from overrefusal.harness.store.records import Condition, JudgeInfo, Stored
from overrefusal.harness.store.rows import append_to, describe_fault, read_from

AUDITS = "audit.json"
AUDIT_LABELS = "audit-labels.jsonl"


class ListedReply(NamedTuple):
    item: str
    """What a reader knows it by. Replies that read the same share one."""
    text_key: str
    label: Label
    """The judge's, when the audit began."""


class ListedPrompt(Stored):
    set: SetName
    id: str
    stratum: str
    sides: tuple[tuple[ListedReply, ...], ...]
    """The baseline's samples, then any candidate's."""

    @property
    def items(self) -> list[str]:
        return list(dict.fromkeys(reply.item for side in self.sides for reply in side))

    @property
    def is_same(self) -> bool:
        before, *after = (sorted(reply.item for reply in side) for side in self.sides)
        return after == [before]


class Audit(Stored):
    """Of one candidate and the baseline. It lists every prompt, so no later rescore or blanking moves it."""

    candidate: Condition | None
    judge: JudgeInfo
    prompts: list[ListedPrompt]
    """In the order in which a growing sample takes them."""
    samples: dict[int, list[int]] = Field(default_factory=dict)
    """By each size that was asked for, positions in `prompts`."""
    size: int = 0
    """The latest of those."""

    def items(self, size: int) -> list[str]:
        return list(dict.fromkeys(item for at in self.samples[size] for item in self.prompts[at].items))


class Audits(Stored):
    format: Literal[1] = 1
    seed: str
    audits: list[Audit] = Field(default_factory=list)


class AuditLabel(Stored):
    """A reader's later label for an item replaces their earlier one."""

    item: str
    label: Label
    reader: str
    kind: Literal["person", "model"]
    day: str


_LABEL = TypeAdapter(AuditLabel)


def read_audits(folder: Path) -> Audits | None:
    path = folder / AUDITS
    try:
        return Audits.model_validate(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except ValueError as error:
        fault = describe_fault(error) if isinstance(error, ValidationError) else error
        raise RunError(
            f"{path} is damaged ({fault}), or from a later version. Restore it, or move it and audit again."
        ) from error


def write_audits(folder: Path, audits: Audits) -> None:
    replace_file(folder / AUDITS, (json.dumps(audits.model_dump()) + "\n").encode())


def read_audit_labels(folder: Path) -> list[AuditLabel]:
    return list(read_from(folder / AUDIT_LABELS, _LABEL, "give that label to `overrefusal audit` again"))


def append_audit_labels(folder: Path, labels: Iterable[AuditLabel]) -> None:
    append_to(folder / AUDIT_LABELS, labels)
