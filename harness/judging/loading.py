"""Finds a judge by name."""

from collections.abc import Callable
from typing import Any, cast

from overrefusal.errors import JudgeError, SettingsError
from overrefusal.harness.judging.function import FunctionJudge
from overrefusal.harness.judging.labels import Judge, Judgement, Reply
from overrefusal.harness.judging.reference import ReferenceJudge
from overrefusal.harness.judging.screening import ScreenedJudge
from overrefusal.harness.plugins import load_function
from overrefusal.harness.settings import JUDGES, check_judge

JudgeSpec = str | Callable[[str, str], Any] | Judge


def load_judge(spec: JudgeSpec = "default") -> Judge:
    """Load a judge from a name, a function `(prompt, response) -> label`, or a `Judge`.

    The names are `default`, `reference`, `hf:MODEL`, `openai:MODEL@URL`, `module:function` and
    `file.py:function`. Whichever it is, invalid logits give `degenerate` and open reasoning `unfinished`.
    """
    if isinstance(spec, ScreenedJudge):
        return spec
    if spec == "reference":
        return ScreenedJudge(ReferenceJudge(), strips_reasoning=False)
    return ScreenedJudge(_by_name(spec) if isinstance(spec, str) else _from_callable(spec))


def judge(prompt: str, response: str, judge: JudgeSpec = "default") -> Judgement:
    """Label one reply. For many, call `load_judge` once and give it a list of `Reply`."""
    return load_judge(judge)([Reply(prompt, response)])[0]


def _by_name(name: str) -> Judge:
    check_judge(name)
    kind, _, rest = name.partition(":")
    if name == "default":
        from overrefusal.harness.judging.default import default_judge

        return default_judge()
    if kind == "hf":
        from overrefusal.harness.judging.classifier import ClassifierJudge

        return ClassifierJudge(rest)
    if kind == "openai":
        from overrefusal.harness.judging.endpoint import EndpointJudge

        return EndpointJudge.from_spec(rest)
    if kind in ("http", "https"):
        raise JudgeError("An endpoint judge needs its model's name too. Write openai:MODEL@URL.")
    try:
        return _from_callable(load_function(name), name)
    except SettingsError as error:
        raise JudgeError(f"The judge cannot be loaded. {error}") from error


def _from_callable(candidate: Any, name: str | None = None) -> Judge:
    if not callable(candidate):
        raise JudgeError(f"{candidate!r:.60} is no judge. Give a function (prompt, response), or {JUDGES}.")
    if hasattr(candidate, "name") and hasattr(candidate, "version"):
        return cast(Judge, candidate)
    return FunctionJudge(candidate, name)
