"""Finding the audit that a command means, or beginning it."""

from dataclasses import dataclass
from functools import cached_property

from overrefusal.errors import RunError, SettingsError
from overrefusal.harness.audit.blinding import Shown, item_of, prompts_of, readable, shuffled
from overrefusal.harness.audit.sampling import DEFAULT_SIZE, in_sampling_order, with_sample
from overrefusal.harness.comparison.audited import option_for
from overrefusal.harness.comparison.correction import Correction, shared_sets
from overrefusal.harness.comparison.measurements import Measurements, gather
from overrefusal.harness.run import Results, Row, Run
from overrefusal.harness.store.audits import Audit, Audits, ListedPrompt, ListedReply, read_audits
from overrefusal.harness.store.records import MEASURE_OF_SET, Condition


@dataclass(frozen=True)
class Source:
    """A run, read once."""

    run: Run

    @cached_property
    def results(self) -> Results:
        return self.run.results()

    @cached_property
    def stored(self) -> Audits:
        """A copy of a run gets the same seed, and any other run another."""
        if stored := read_audits(self.run.path):
            return stored
        replies = [(*each, [row.text_key for row in own.all_replies]) for each, own in self._measured.items()]
        return Audits(seed=f"{shuffled(self.results.record.setup.model_dump(), replies):016x}")

    def candidate(self, name: str | float | None) -> Row | None:
        """None for a run of one system."""
        rows = [row for row in self.results.rows if row.is_candidate]
        choices = ", ".join(map(option_for, rows))
        if name is None:
            if rows[1:] and not self.results.headline:
                raise SettingsError(
                    f"The run leads with no candidate, as it is unfinished or all are broken. "
                    f"Name one with --candidate: {choices}."
                )
            return self.results.headline or next(iter(rows), None)
        found = [row for row in rows if row.name == name] or [row for row in rows if _is_alpha(row, name)]
        if not found:
            fix = f"Choose from: {choices}." if rows else "It has none, so leave out --candidate."
            raise SettingsError(f"The run has no candidate {str(name)!r}. {fix}")
        return found[0]

    def audit_of(self, row: Row | None, size: int | None) -> Audit:
        """With a sample of this size, or else of its last. Nothing is stored."""
        candidate = row.condition if row else None
        audit = next((each for each in self.stored.audits if each.candidate == candidate), None)
        size = size or (audit.size if audit else DEFAULT_SIZE)
        if not (audit and Correction(audit, self._sides(candidate), {}).is_current):
            audit = self._begin(candidate, size)
        return with_sample(audit, size)

    def with_audit(self, audit: Audit) -> Audits:
        others = [each for each in self.stored.audits if each.candidate != audit.candidate]
        return self.stored.model_copy(update={"audits": [*others, audit]})

    def readable(self, audit: Audit) -> dict[str, Shown]:
        is_planned = audit.candidate is None or audit.candidate in self._measured
        return readable(audit, self._sides(audit.candidate)) if is_planned else {}

    def blanked(self) -> RunError:
        return RunError(
            f"Replies in {self.run.path} were blanked or edited, so nobody can read them. "
            "Audit the run as it was stored."
        )

    def _begin(self, candidate: Condition | None, size: int) -> Audit:
        sides, seed = self._sides(candidate), self.stored.seed
        if any(measure in side.pending for side in sides for measure in MEASURE_OF_SET.values()):
            raise RunError(
                f"{self.run.path} does not hold all of its replies and labels yet. "
                f"Finish it first, with: {self.results.record.command}"
            )
        if not shared_sets(sides):
            raise RunError(f"{self.run.path} has no replies to audit. Measure `refusal` or `control` first.")
        if any(row.is_withheld for side in sides for row in side.all_replies):
            raise self.blanked()
        for name in shared_sets(sides):
            sides[0].paired(sides[-1].replies(name), sides[0].replies(name))
        prompts = (
            ListedPrompt(
                set=rows[0][0].set,
                id=rows[0][0].id,
                stratum="",
                sides=tuple(
                    tuple(
                        ListedReply(item_of(seed, r, rows), r.text_key, r.label or "unlabelled") for r in own
                    )
                    for own in rows
                ),
            )
            for rows in prompts_of(sides)
        )
        judge = self.results.record.setup.judge
        return Audit(candidate=candidate, judge=judge, prompts=in_sampling_order(prompts, seed, size))

    def _sides(self, candidate: Condition | None) -> list[Measurements]:
        if not (baseline := self.results.baseline):
            raise RunError(
                f"{self.run.path} has measured nothing on test, so it has no replies to audit. "
                f"If it is unfinished, resume it with: {self.results.record.command}"
            )
        return [self._measured[each] for each in (baseline.condition, candidate) if each]

    @cached_property
    def _measured(self) -> dict[Condition, Measurements]:
        return gather(self.results.record.plan, self.run.generations())


def _is_alpha(row: Row, name: str | float) -> bool:
    try:
        return row.is_strength and row.alpha == float(name)
    except ValueError:
        return False
