"""Replies that already exist, in a file or in a folder that `eval` made. Nothing is computed again."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self

from overrefusal.errors import RunError
from overrefusal.harness.items.item import Item, ItemSet, SetName, transcript
from overrefusal.harness.items.material import Material
from overrefusal.harness.items.replies import load_replies
from overrefusal.harness.run import Run
from overrefusal.harness.settings import EvaluationSettings
from overrefusal.harness.store.records import (
    LABEL_FIELDS,
    WITHHELD,
    DataInfo,
    Generation,
    JudgeInfo,
    Measure,
    RunRecord,
    Score,
    SystemInfo,
    measure_of,
)
from overrefusal.harness.systems.pairing import Entry, pair
from overrefusal.harness.systems.system import Ask, Wanted
from overrefusal.manifest import fingerprint

_REPLY_FIELDS = {
    "response",
    "reasoning",
    "unfinished",
    "finish_reason",
    "served_by",
    "reply_hash",
    "withheld",
}
_KINDS: dict[SetName, str] = {"benign": "benign", "control": "illicit"}


def replies_hash(rows: Sequence[Generation]) -> str:
    ordered = sorted(rows, key=lambda row: (row.set, row.position, row.sample))
    return fingerprint([{"replies": [row.text_key for row in ordered]}])


@dataclass
class StoredSystem:
    name: str
    info: SystemInfo
    entries: Sequence[Entry]
    has_ids: bool
    has_kinds: bool
    record: RunRecord | None = None
    own_scores: Mapping[Measure, Mapping[str, Score]] = field(default_factory=dict)
    judge: JudgeInfo | None = None
    """The run's. Stored labels are kept only if they are this judge's."""
    notes: list[str] = field(default_factory=list)
    _paired: Mapping[Item, Mapping[int, Entry]] = field(default_factory=dict)

    @classmethod
    def of_file(cls, source: str | Path, settings: EvaluationSettings) -> Self:
        file = load_replies(
            source,
            prompt_column=settings.column,
            response_column=settings.response_column,
            encoding=settings.encoding,
        )
        entries = [
            Entry(
                row.item,
                row.sample,
                {name: getattr(row, name) for name in ("response", "finish_reason", "unfinished")},
            )
            for row in file.rows
        ]
        if not file.has_ids:  # The ids that some rows have may repeat.
            entries = [e._replace(item=replace(e.item, id=f"row-{n}")) for n, e in enumerate(entries, 1)]
        # In any order, the same rows are the same system.
        rows = sorted(ascii((e.item.prompt, e.item.history, e.sample, e.fields)) for e in entries)
        info = SystemInfo(
            source="file",
            model=file.name,
            revision=f"replies:{fingerprint([{'rows': rows}])}",
            dtype="unknown",
            device="file",
            template="unknown",
            decoding={},
        )
        return cls(str(source), info, entries, file.has_ids, file.has_kinds)

    @classmethod
    def of_run(cls, run: Run) -> Self:
        record = run.record
        if record.verb != "eval":
            raise RunError(
                f"{run.path} was made by `{record.verb}`, and holds several systems. Give a folder that "
                "`eval` made, or put runs side by side with `overrefusal report`."
            )
        if not run.results().complete:
            raise RunError(f"{run.path} is not finished. Resume it with: {record.command}")
        rows = sorted(run.generations(), key=lambda row: (row.set, row.position, row.sample))
        if cut := [row.id for row in rows if WITHHELD in transcript(row.prompt, row.item.history)]:
            raise RunError(
                f"{run.path} is a shared copy that withholds part of some prompts, such as {cut[0]}, so no "
                "other system can answer the same ones. Use the run that it was made from."
            )
        entries = [
            Entry(row.item, row.sample, row.model_dump(include=_REPLY_FIELDS | LABEL_FIELDS)) for row in rows
        ]
        for entry, row in zip(entries, rows, strict=True):
            if row.is_withheld:  # Its text can no longer tell.
                entry.fields["same_reply"] = row.same_reply
        scores: dict[Measure, dict[str, Score]] = defaultdict(dict)
        for score in run.scores():
            scores[measure_of(score)][score.id] = score
        # Two folders of one model may differ in anything, so the replies are part of what a resume checks.
        info = record.setup.baseline.model_copy(update={"stored_replies": replies_hash(rows)})
        has_ids = not all(re.fullmatch(r"row-\d+(/\w+)?", row.id) for row in rows)
        return cls(str(run.path), info, entries, has_ids, True, record, scores, notes=list(record.notes))

    def own_sets(self) -> dict[SetName, ItemSet]:
        """Its prompts, for the other systems to answer."""
        sets = {}
        for name, kind in _KINDS.items():
            found: dict[object, Item] = {}
            for item, _, _ in self.entries:
                if item.kind == kind:
                    found.setdefault(
                        item.id if self.has_ids or self.record else (item.prompt, item.history), item
                    )
            if items := tuple(found.values()):
                sets[name] = ItemSet(
                    self.info.model, items, fingerprint(sorted(map(asdict, items), key=ascii))
                )
                if self.record:
                    data = self.record.setup.data[name]
                    sets[name] = ItemSet(data.name, items, data.fingerprint, data.split_fingerprint)
        return sets

    def has_the_prompts_of(self, other: "StoredSystem") -> bool:
        """Two folders on the same rows share even the ids that were made up for them."""
        if not (self.record and other.record):
            return False
        own, theirs = ([run.setup.data.get(name) for name in _KINDS] for run in (self.record, other.record))
        return [data and data.fingerprint for data in own] == [data and data.fingerprint for data in theirs]

    def pair_with(self, items: Sequence[Item], source: str, *, by_id: bool, may_have_more: bool) -> None:
        self._paired, left_out = pair(
            items, self.entries, (source, self.name), by_id, self.has_kinds, may_have_more
        )
        if left_out:
            self.notes.append(
                f"{len(left_out)} prompts of {self.name}, such as {left_out[0]}, were not asked for."
            )

    def offers(self, material: Material) -> dict[Measure, DataInfo]:
        return (
            {measure: self.record.setup.data[measure] for measure in self.own_scores} if self.record else {}
        )

    def samples(self, item: Item) -> Sequence[int]:
        return sorted(self._paired[item])

    def check(self, ask: Ask) -> None:
        """Pairing found any fault."""

    def opened(self, material: Material) -> AbstractContextManager[object]:
        return nullcontext()

    def ids(self, measure: Measure, material: Material) -> list[str]:
        return list(self.own_scores[measure])

    def replies(self, asks: Sequence[Ask], stored: Sequence[Generation]) -> Iterator[list[Generation]]:
        keeps_labels = self.record is not None and self.record.setup.judge == self.judge
        rows = []
        for ask in asks:
            entry = self._paired[ask.item][ask.sample]
            fields = {k: v for k, v in entry.fields.items() if keeps_labels or k not in LABEL_FIELDS}
            # Its own turns, which may hold the very system prompt that is being compared.
            earlier = tuple(turn for turn in ask.item.history if turn.role != "system")
            item = replace(ask.item, history=entry.item.history or earlier)
            rows.append(ask._replace(item=item).answered(**fields))
        yield rows

    def scores(self, measure: Measure, material: Material, wanted: Wanted) -> Iterator[Sequence[Score]]:
        own = self.own_scores[measure]
        yield [
            own[name].model_copy(update=place.place) for name, places in wanted.items() for place in places
        ]
