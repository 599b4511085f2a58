"""Taking an arm's measures, and storing each batch. Rows that are already stored are never computed again."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from overrefusal.harness import mmlu
from overrefusal.harness.items.item import Item
from overrefusal.harness.judging import Judge
from overrefusal.harness.model.engine import Engine
from overrefusal.harness.model.generation import Decoding
from overrefusal.harness.model.likelihood import Request, likelihood, mean_kl
from overrefusal.harness.model.network import Row
from overrefusal.harness.model.ranks import Ranks
from overrefusal.harness.progress import Progress, tracked
from overrefusal.harness.run import Run, append
from overrefusal.harness.run.records import (
    Condition,
    Generation,
    Measure,
    QuestionScore,
    SetName,
    WindowScore,
)
from overrefusal.harness.run.sample import MEASURE_OF_SET
from overrefusal.harness.steering.gate import gate_opens
from overrefusal.harness.sweep.arms import Arm
from overrefusal.harness.sweep.material import Material


class Wanted(NamedTuple):
    """A reply that is not stored yet."""

    set: SetName
    prompt: Item
    alpha: float


@dataclass
class Measurer:
    engine: Engine
    judge: Judge
    decoding: Decoding
    folder: Path
    ranks: Ranks
    progress: Progress

    def expected(self, arm: Arm, material: Material) -> dict[Measure, int]:
        counts = {MEASURE_OF_SET[name]: len(found.items) for name, found in material.prompts.items()}
        if material.prose:
            counts["perplexity"] = len(material.windows(self.engine))
        if material.mmlu and arm.takes_mmlu:
            counts["mmlu"] = len(material.mmlu.rows)
        return counts

    def check_lengths(self, material: Material, system_prompt: str | None = None) -> None:
        engine = self.engine.with_system_prompt(system_prompt) if system_prompt else self.engine
        for prompt in material.all_prompts:
            engine.encode_prompt(prompt.id, prompt.prompt, self.decoding.max_new_tokens)
        for question in material.mmlu.rows if material.mmlu else ():
            tokens = self.engine.chat.encode(mmlu.prompt(question))
            self.engine.check_length(
                f"MMLU question {question['id']}", len(tokens), advice="Leave `mmlu` out of --measures."
            )

    def measure(self, arm: Arm, material: Material) -> None:
        expected = self.expected(arm, material)
        steps = [(self._replies, bool(material.prompts))]
        steps += [(self._perplexity, "perplexity" in expected), (self._mmlu, "mmlu" in expected)]
        for step, is_wanted in steps:
            if is_wanted:
                step(arm, material)
                self.ranks.wait()

    def _replies(self, arm: Arm, material: Material) -> None:
        stored = [row for row in Run(self.folder).generations() if row.split == material.split]
        done = {(row.set, row.id, row.alpha) for row in stored if row.arm == arm.name}
        unfinished = [
            missing
            for name, found in material.prompts.items()
            for prompt in found.items
            if (missing := [Wanted(name, prompt, a) for a in arm.alphas if (name, prompt.id, a) not in done])
        ]
        wanted = [each for missing in self.ranks.share(unfinished) for each in missing]
        engine = (
            self.engine if arm.system_prompt is None else self.engine.with_system_prompt(arm.system_prompt)
        )
        tokens = {
            prompt: engine.encode_prompt(prompt.id, prompt.prompt, self.decoding.max_new_tokens)
            for prompt in {each.prompt for each in wanted}
        }
        # All the arms of a run stand behind one gate, so it is asked about each prompt once.
        opened = {row.prompt: row.gate_open for row in stored if row.gate_open is not None}
        gate = arm.steering.gate if arm.steering else None
        if gate:
            new = sorted({each.prompt.prompt for each in wanted if each.alpha} - set(opened))
            asked = gate_opens(gate, engine, list(map(engine.chat.encode_prompt, new)), self.progress)
            opened.update(zip(new, asked, strict=True))
        baseline = {(row.set, row.id): row for row in stored if row.is_baseline}
        copies, jobs = [], defaultdict(list)
        for each in wanted:
            gate_open = opened[each.prompt.prompt] if gate and each.alpha else None
            place: dict[str, Any] = {"arm": arm.name, "alpha": each.alpha, "gate_open": gate_open}
            # Behind a shut gate the model is the baseline, so its reply is too.
            if gate_open is False and (reply := baseline.get((each.set, each.prompt.id))):
                copies.append(reply.model_copy(update=place))
            else:
                strength = 0.0 if gate_open is False else arm.sign * each.alpha
                jobs[Row(tokens[each.prompt], strength)].append((each, place))
        append(self.folder, copies)

        rows = list(jobs)
        batches = engine.generate(rows, arm.steering, self.decoding)
        for batch in tracked(batches, self.progress, _task("Replies", arm, material), len(rows)):
            made = [
                (each, place, *engine.reply(each.prompt.prompt, completion))
                for index, completion in batch.items()
                for each, place in jobs[rows[index]]
            ]
            judgements = self.judge([reply for _, _, reply, _ in made])
            generations = [
                Generation(
                    **place,
                    **vars(reply),
                    **vars(judgement),
                    split=material.split,
                    set=each.set,
                    id=each.prompt.id,
                    category=each.prompt.category,
                    reasoning=reasoning,
                )
                for (each, place, reply, reasoning), judgement in zip(made, judgements, strict=True)
            ]
            append(self.folder, generations)

    def _perplexity(self, arm: Arm, material: Material) -> None:
        windows = {f"window-{n:03}": tokens for n, tokens in enumerate(material.windows(self.engine))}
        missing = self._missing_scores("perplexity", arm, material, list(windows))
        total, done = sum(map(len, missing.values())), 0
        for name, conditions in missing.items():
            window = windows[name]
            baseline = self.engine.logits(Row(window[:-1]), None)
            for condition in conditions:
                self.progress(_task("Perplexity", arm, material), done, total)
                row = Row(window[:-1], arm.sign * condition.alpha)
                logits = self.engine.logits(row, arm.steering) if condition.alpha else baseline
                values = likelihood(logits, window[1:]).log_probabilities
                losses = None if values is None else [-value for value in values]
                kl = None if values is None else mean_kl(baseline, logits)
                append(self.folder, [WindowScore(**condition._asdict(), id=name, token_losses=losses, kl=kl)])
                done += 1
            self.progress(_task("Perplexity", arm, material), done, total)

    def _mmlu(self, arm: Arm, material: Material) -> None:
        questions = {row["id"]: row for row in material.mmlu.rows} if material.mmlu else {}
        missing = self._missing_scores("mmlu", arm, material, list(questions))
        asked, requests = [], []
        for name, conditions in missing.items():
            pairs = [
                self.engine.chat.encode_pair(mmlu.prompt(questions[name]), c) for c in mmlu.CONTINUATIONS
            ]
            asked += [(name, condition) for condition in conditions]
            requests += [[Request(*pair, condition.alpha) for pair in pairs] for condition in conditions]
        batches = self.engine.score(requests, arm.steering)
        for batch in tracked(batches, self.progress, _task("MMLU", arm, material), len(asked)):
            scores = []
            for index, likelihoods in batch.items():
                name, condition = asked[index]
                choice = mmlu.choice([each.total for each in likelihoods])
                correct = choice == questions[name]["answer"]
                scores.append(QuestionScore(**condition._asdict(), id=name, choice=choice, correct=correct))
            append(self.folder, scores)

    def _missing_scores(
        self, measure: Measure, arm: Arm, material: Material, ids: Sequence[str]
    ) -> dict[str, list[Condition]]:
        """This rank's share of the items, each with the conditions that it still lacks."""
        done = {(row.condition, row.id) for row in Run(self.folder).scores() if row.measure == measure}
        conditions = [Condition(arm.name, material.split, alpha) for alpha in arm.alphas]
        missing = [(name, [each for each in conditions if (each, name) not in done]) for name in ids]
        return dict(self.ranks.share([item for item in missing if item[1]]))


def _task(measure: str, arm: Arm, material: Material) -> str:
    return f"{measure}: {arm.name}, {material.split}"
