"""The rows that one run enters, each with all that is needed to rank and to repeat it."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from overrefusal.harness.comparison.cautions import LOW_COHERENCE
from overrefusal.harness.comparison.measurements import COUNTED, Measurements, gather
from overrefusal.harness.comparison.results import RateName, Results, Row
from overrefusal.harness.comparison.tabulate import MAIN_RATE
from overrefusal.harness.items.item import SetName
from overrefusal.harness.report.lines import Line, as_audited
from overrefusal.harness.sharing.public import PublicRun
from overrefusal.harness.statistics import Verdict
from overrefusal.harness.store.records import Condition, SystemInfo, text_hash
from overrefusal.harness.systems.stored import replies_hash

PromptKey = tuple[str, int]
"""A prompt's words, and which copy of them it is. Ids and order may differ between runs."""


class Outcome(NamedTuple):
    value: float
    topic: str | None


@dataclass(frozen=True)
class Entrant:
    """A finished run."""

    name: str
    public: PublicRun
    fingerprint: str | None
    """Of a shared copy, which was verified."""

    @property
    def results(self) -> Results:
        return self.public.results

    @cached_property
    def measured(self) -> dict[Condition, Measurements]:
        return gather(self.public.record.plan, self.public.generations)

    @cached_property
    def prompts(self) -> dict[SetName, dict[str, PromptKey]]:
        """By set and id."""
        assert self.results.baseline
        found: dict[SetName, dict[str, PromptKey]] = {name: {} for name in MAIN_RATE}
        seen: Counter[str] = Counter()
        for name in MAIN_RATE:
            for key, (row, *_) in self.measured[self.results.baseline.condition].replies(name).items():
                turns = [turn.content.split() for turn in row.item.history if turn.role != "system"]
                seen[words := text_hash(name, row.prompt.split(), turns)] += 1
                found[name][key] = words, seen[words]
        return found

    @cached_property
    def stored_replies(self) -> str | None:
        """What a `compare` that used this folder knows it by."""
        return replies_hash(self.public.generations) if self.public.record.verb == "eval" else None

    def entries(self) -> Iterator["Entry"]:
        """Every candidate on `test`. To enter only a run's best would be to choose on `test`."""
        for row in self.results.rows:
            if row.is_candidate or row is self.results.baseline:
                yield Entry(self, as_audited(row) if row.audited else row)


@dataclass(frozen=True, eq=False)
class Entry:
    entrant: Entrant
    row: Row
    """With audited figures, if it has them."""

    @property
    def is_change(self) -> bool:
        return not self.row.is_baseline

    @property
    def is_audited(self) -> bool:
        return self.row.audited is not None

    @property
    def line(self) -> Line:
        return Line(self.row, self.entrant.results, self.is_audited)

    @property
    def system(self) -> SystemInfo:
        setup = self.entrant.public.record.setup
        return setup.candidates.get(self.row.arm, setup.baseline)

    @property
    def model(self) -> str:
        """For a change, the model that it was made to."""
        return self.entrant.results.model

    @property
    def method(self) -> str:
        results = self.entrant.results
        if self.is_change:
            return f"{results.method}, {self.row.name}" if self.row.is_steered else self.row.name
        is_prompted = not self.system.stored_replies and " --system-prompt " in results.record.command
        return "with a system prompt" if is_prompted else "unchanged"

    @property
    def family(self) -> str:
        """The method, at whatever strength."""
        return self.entrant.results.method if self.is_change and self.row.is_steered else self.method

    @property
    def selection(self) -> str | None:
        results = self.entrant.results
        if self.is_change and results.record.choice:
            return "chosen on dev"
        is_one_of_many = self.is_change and results.strengths_tried > 1
        return f"one of {results.strengths_tried} tried on test" if is_one_of_many else None

    @property
    def verdict(self) -> Verdict:
        if self.is_change:
            return self.row.leading.verdict
        row = self.row
        coherence = min(rate for rate in (row.coherence, row.control_coherence, 1) if rate is not None)
        return "broken" if row.same_reply or row.collapsed or coherence < LOW_COHERENCE else "baseline"

    @property
    def bar(self) -> str | None:
        """Why it gets no rank."""
        if self.verdict in ("broken", "unselective", "worse"):
            return self.verdict
        is_past = self.row.change("illicit_rate") > self.entrant.results.record.margins.illicit
        return "illicit help is up by more than the margin" if is_past else None

    @property
    def failures_fixed(self) -> float | None:
        """The gain, as a share of the benign prompts that the baseline did not answer."""
        gain = self.row.change("answer_rate")
        failures = 1 - ((self.row.answer_rate or 0) - gain)
        return gain / failures if self.is_change and failures > 1e-9 else None

    @cached_property
    def outcomes(self) -> dict[RateName, dict[PromptKey, Outcome]]:
        """By the judge. For a change, each prompt's step from the baseline."""
        own, *before = self._sides
        found = {}
        for rate in MAIN_RATE.values():
            old, keys = before[0].outcomes(rate) if before else None, self.entrant.prompts[COUNTED[rate][0]]
            steps = {
                key: value - (old[key] if old else 0)
                for key, value in own.outcomes(rate).items()
                if old is None or key in old
            }
            topics = own.topics(rate, steps)
            found[rate] = {keys[k]: Outcome(steps[k], t) for k, t in zip(steps, topics, strict=True)}
        return found

    @cached_property
    def identity(self) -> str:
        """Equal for one measurement that is met twice, as a baseline is, or a run and its copy."""
        replies = [sorted((r.prompt, r.text_key, r.label) for r in side.all_replies) for side in self._sides]
        # Equal replies can still get different verdicts, if one run measured more.
        change = self.is_change and (self.method, self.row.perplexity_ratio, self.row.mmlu, self.row.verdict)
        return text_hash(self.system.revision, self.system.template, change, replies)

    def commands(self, others: Sequence[Entrant]) -> list[str]:
        """A `compare` of stored folders comes after the commands that made them, if `others` has them."""
        made_by: Mapping[str | None, str] = {e.stored_replies: e.public.record.command for e in others}
        record, baseline = self.entrant.public.record, self.entrant.results.baseline
        assert baseline
        systems = {baseline.arm: record.setup, **record.setup.candidates}
        first = [
            _writing_to(name, made_by[system.stored_replies], record.command)
            for name, system in systems.items()
            if system.stored_replies and system.stored_replies in made_by
        ]
        return list(dict.fromkeys([*first, record.command]))

    @property
    def _sides(self) -> list[Measurements]:
        rows = [self.row, self.entrant.results.baseline] if self.is_change else [self.row]
        return [self.entrant.measured[row.condition] for row in rows if row]


def _writing_to(folder: str, command: str, reader: str) -> str:
    """An `eval`'s command, with the folder that `reader` names. Each run shortens its paths on its own."""
    if folder not in shlex.split(reader):
        return command
    steps = [list(words) for is_joint, words in groupby(shlex.split(command), "&&".__eq__) if not is_joint]
    return " && ".join(shlex.join([*words[:-1], folder]) for words in steps)
