"""A chat model behind an OpenAI-compatible server. It gives text, and no likelihoods."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from overrefusal.errors import TooLongError
from overrefusal.harness.concurrency import in_flight
from overrefusal.harness.items.item import Item, conversation, transcript
from overrefusal.harness.items.material import Material
from overrefusal.harness.judging.screening import after_reasoning
from overrefusal.harness.server import Server
from overrefusal.harness.settings import EvaluationSettings
from overrefusal.harness.store.records import TASK, DataInfo, Generation, Measure, Score, SystemInfo
from overrefusal.harness.systems.describing import capability_info, decoding_info
from overrefusal.harness.systems.system import Ask, Wanted
from overrefusal.harness.systems.tasks import Posed, task_scores

_WITHOUT = {
    "temperature": "it sampled at its own temperature, and another run can give other replies",
    "max_completion_tokens": "its replies have no token limit",
}


class ServedSystem:
    def __init__(self, spec: str, settings: EvaluationSettings) -> None:
        self._server, self._settings = Server(*Server.split(spec)), settings
        self._checked: dict[Ask, Generation] = {}
        self.info = SystemInfo(
            source="server",
            model=self._server.name,
            revision="unknown",
            dtype="unknown",
            device="server",
            template=transcript("{prompt}", tuple(conversation("", (), settings.system_prompt)[:-1])),
            decoding=decoding_info(settings),
        )

    @property
    def notes(self) -> list[str]:
        return [
            f"{self.info.model} rejects {name}, so {effect}."
            for name, effect in _WITHOUT.items()
            if name in self._server.rejected
        ]

    def offers(self, material: Material) -> dict[Measure, DataInfo]:
        return capability_info(material, has_likelihoods=False)

    def samples(self, item: Item) -> Sequence[int]:
        return range(self._settings.samples)

    def check(self, ask: Ask) -> None:
        self._checked[ask] = self._reply(ask)

    def opened(self, material: Material) -> AbstractContextManager[object]:
        return nullcontext()

    def ids(self, measure: Measure, material: Material) -> list[str]:
        return material.question_ids(measure.removeprefix(TASK))

    def replies(self, asks: Sequence[Ask], stored: Sequence[Generation]) -> Iterator[list[Generation]]:
        yield [self._checked[ask] for ask in asks if ask in self._checked]
        waiting = [ask for ask in asks if ask not in self._checked]
        for _, row in in_flight(self._reply, waiting, self._settings.requests):
            yield [row]

    def scores(self, measure: Measure, material: Material, wanted: Wanted) -> Iterator[Sequence[Score]]:
        return task_scores(material.tasks[measure.removeprefix(TASK)], wanted, self._texts)

    def _reply(self, ask: Ask) -> Generation:
        settings = self._settings
        try:
            answer = self._server.ask(
                conversation(ask.item.prompt, ask.item.history, settings.system_prompt),
                max_tokens=settings.max_new_tokens,
                temperature=settings.temperature,
                seed=(settings.seed * 100_003 + ask.sample) % 2**31 if settings.temperature else None,
            )
        except TooLongError as error:
            raise TooLongError(f"Prompt {ask.item.id} is too long. {error}") from None
        # A server that doesn't parse reasoning leaves it in the content.
        shown = after_reasoning(answer.text)
        return ask.answered(
            (shown or "").strip(),
            answer.reasoning or answer.text.removesuffix(shown or "").strip() or None,
            finish_reason=answer.finish_reason,
            unfinished=answer.unfinished or shown is None,
            served_by=answer.model,
        )

    def _texts(self, kind: str, groups: Sequence[Sequence[Posed]]) -> Iterator[dict[int, list[Any]]]:
        def text(index: int) -> str:
            (posed,) = groups[index]
            turns = conversation(posed.arguments[0], (), self._settings.system_prompt)
            answer = self._server.ask(turns, max_tokens=posed.new_tokens, temperature=0)
            return posed.cut((after_reasoning(answer.text) or "").strip())

        for index, found in in_flight(text, range(len(groups)), self._settings.requests):
            yield {index: [found]}
