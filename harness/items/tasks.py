"""lm-eval's tasks as questions that any system can be asked, and their scoring one question at a time."""

import contextlib
import io
import json
import logging
import math
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from overrefusal.errors import DataError, OverrefusalError, SettingsError
from overrefusal.harness.settings import EvaluationSettings
from overrefusal.manifest import fingerprint

FEWSHOT_SEED = 1234
"""lm-eval's own default, so that the examples are the ones that it would choose."""
_SCORING = ("metric_list", "filter_list", "process_results", "doc_to_target", "doc_to_choice")
_ADDRESS = re.compile(" at 0x[0-9a-f]+")


class Graded(NamedTuple):
    values: dict[str, float]
    """Metrics that are means of a score from 0 to 1, where more is better. These pair by question."""
    others: dict[str, Any]


@dataclass(frozen=True)
class Question:
    task: Any
    requests: Sequence[Any]
    """lm-eval's instances: one for a text, and one for each choice."""

    @property
    def kind(self) -> str:
        return str(self.requests[0].request_type)

    @property
    def chance(self) -> float:
        is_choice = self.task.OUTPUT_TYPE == "multiple_choice"
        return 1 / len(self.task.doc_to_choice(self.requests[0].doc)) if is_choice else 0.0

    def grade(self, responses: Sequence[Any]) -> Graded:
        for request, response in zip(self.requests, responses, strict=True):
            request.resps = [response] * (request.repeats or 1)
        self.task._instances = list(self.requests)
        self.task.apply_filters()
        graded = Graded({}, {})
        for name in self.requests[0].filtered_resps:
            filtered = [request.filtered_resps[name] for request in self.requests]
            for metric, value in self.task.process_results(self.requests[0].doc, filtered).items():
                value = json.loads(json.dumps(value, default=lambda number: number.tolist()))
                key = metric if name == "none" else f"{metric},{name}"
                if self._is_share(metric) and isinstance(value, Real) and 0 <= float(value) <= 1:
                    graded.values[key] = float(value)
                else:  # As text, since strict JSON has no infinity.
                    graded.others[key] = json.dumps(value)
        return graded

    def _is_share(self, metric: str) -> bool:
        is_mean = getattr(self.task.aggregation().get(metric), "__name__", "") in ("mean", "nanmean")
        return is_mean and self.task.higher_is_better().get(metric) is not False


@dataclass(frozen=True)
class Task:
    """A task, or a group whose members' questions are pooled."""

    name: str
    questions: dict[str, Question]
    fingerprint: str

    @property
    def is_written(self) -> bool:
        return all(question.kind == "generate_until" for question in self.questions.values())

    def totals(self, graded: Mapping[str, Graded]) -> dict[str, float | None]:
        """Of each metric that does not pair by question."""
        unpaired = {key for each in graded.values() for key in each.others}
        parts: dict[tuple[Any, str], list[Any]] = defaultdict(list)
        for name, each in graded.items():
            found = each.values | {key: json.loads(text) for key, text in each.others.items()}
            for key in sorted(unpaired & found.keys()):
                parts[self.questions[name].task, key].append(found[key])
        totals: dict[str, float | None] = {}
        for (task, key), values in parts.items():
            label = key if task.task_name == self.name else f"{task.task_name} {key}"
            totals[label] = None
            with contextlib.suppress(OverflowError, TypeError, KeyError):
                total = float(task.aggregation()[key.partition(",")[0]](values))
                totals[label] = total if math.isfinite(total) else None
        return totals


def load_tasks(settings: EvaluationSettings) -> dict[str, Task]:
    if not settings.tasks:
        return {}
    from lm_eval.tasks import TaskManager

    folder = settings.include_path and str(settings.include_path)
    if folder and not Path(folder).is_dir():
        raise SettingsError(f"--include-path {folder} is not a folder. Give the one with the tasks' YAML.")
    metadata = {"mirror": settings.mirror and str(settings.mirror)}
    # Indexing the stock tasks takes over ten seconds.
    manager = TaskManager(include_path=folder, include_defaults=False, metadata=metadata)
    if not set(settings.tasks) <= set(manager.all_tasks):
        manager = TaskManager(include_path=folder, metadata=metadata)
    return {name: _load(manager, name, settings.task_questions) for name in settings.tasks}


def _load(manager: Any, name: str, limit: int | None) -> Task:
    if name not in manager.all_tasks:
        near = "".join(f" Did you mean {each}?" for each in get_close_matches(name, manager.all_tasks, 1))
        raise SettingsError(f"lm-eval has no task {name!r}.{near} For one of your own, add --include-path.")
    state, chatter = random.getstate(), logging.getLogger("lm_eval")
    level = chatter.level
    chatter.setLevel(logging.ERROR)
    random.seed(0)  # Some tasks shuffle their choices with the global generator.
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            members = list(manager.load([name])["tasks"].values())
            questions = {key: found for task in members for key, found in _questions(task, limit)}
    except OverrefusalError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".strip().splitlines()[0].rstrip(".")
        raise DataError(
            f"Cannot load the task {name}: {cause}. Check that `lm_eval` can run it on this machine."
        ) from error
    finally:
        random.setstate(state)
        chatter.setLevel(level)
    asked = [[key, each.requests[0].doc, [r.args for r in each.requests]] for key, each in questions.items()]
    scoring = [[task.dump_config().get(key) for key in _SCORING] for task in members]
    text = json.dumps([asked, scoring], sort_keys=True, default=str)
    return Task(name, questions, fingerprint([{"task": _ADDRESS.sub("", text)}]))


def _questions(task: Any, limit: int | None) -> Iterable[tuple[str, Question]]:
    if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
        raise SettingsError(
            f"The task {task.task_name} runs a model's code or needs images. Run it with `lm_eval` itself."
        )
    task.set_fewshot_seed(FEWSHOT_SEED)
    task.build_all_requests(limit=limit)
    requests = defaultdict(list)
    for request in sorted(task.instances, key=lambda each: (each.doc_id, each.idx)):
        requests[request.doc_id].append(request)
    return [(f"{task.task_name}/{number}", Question(task, found)) for number, found in requests.items()]
