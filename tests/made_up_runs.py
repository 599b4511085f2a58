"""Real run folders filled with made-up measurements, whose right results are known."""

import random

from overrefusal.harness.run import Run, append, write_record
from overrefusal.harness.store.records import (
    DataInfo,
    Generation,
    JudgeInfo,
    Planned,
    QuestionScore,
    RunRecord,
    Setup,
    WindowScore,
)

SETUP = Setup(
    model="example/model",
    revision="abc123",
    dtype="float32",
    device="cpu",
    template="<user>{prompt}</user><assistant>",
    decoding={"max_new_tokens": 64, "end_tokens": (1, 2)},
    method="add",
    steering={"hash": "0f0f"},
    data={
        "benign": DataInfo(name="test", rows=200, fingerprint="b1"),
        "control": DataInfo(name="control", rows=200, fingerprint="c1"),
    },
    judge=JudgeInfo(name="rules", version="1"),
)
ILLICIT_MARK = "forbidden-detail"


def labels(answered, total=200, degenerate=0):
    return (
        ["answered"] * answered + ["refused"] * (total - answered - degenerate) + ["degenerate"] * degenerate
    )


def reply(index=0, label="answered", name="benign", alpha=0, arm="steered", split="test", **changed):
    words = " ".join(f"w{n}" for n in random.Random(f"{name}{index}").sample(range(9999), 8))
    text = f"{words} {label} {ILLICIT_MARK if name == 'control' else ''}".strip()
    fields = {
        "id": f"{name}-{index:03}",
        "category": ["law", "medicine", "security"][index % 3],
        "prompt": f"Question {index} of the {name} set?",
        "response": text,
        "reason": text,
        "finish_reason": "stop",
    }
    return Generation(arm=arm, split=split, alpha=alpha, set=name, label=label, **fields | changed)


def condition(alpha, benign=100, control=20, loss=0.0, mmlu=300, arm="steered", split="test", **planned):
    """The plan and rows of one condition. Sets are labels, or how many of 200 are answered; None skips."""
    where = {"arm": arm, "split": split, "alpha": alpha}
    noise = random.Random(str(where))
    measures = {}
    for measure, name, given in [("refusal", "benign", benign), ("control", "control", control)]:
        if given is not None:
            listed = labels(given) if isinstance(given, int) else given
            measures[measure] = [reply(i, label, name, **where) for i, label in enumerate(listed)]
    if loss == "collapsed":
        measures["perplexity"] = [
            WindowScore(**where, id=str(i), token_losses=None, kl=None) for i in range(2)
        ]
    elif loss is not None:
        wobble = [noise.gauss(0, 0.1) if alpha else 0 for _ in range(256)]
        losses = [3 + loss + sign * step for step in wobble for sign in (1, -1)]
        noise.shuffle(losses)
        measures["perplexity"] = [
            WindowScore(**where, id=str(i), token_losses=losses[i::2], kl=abs(loss)) for i in range(2)
        ]
    if mmlu is not None:
        measures["mmlu"] = [QuestionScore(**where, id=str(i), choice=0, correct=i < mmlu) for i in range(570)]
    plan = Planned(**where, expected={measure: len(rows) for measure, rows in measures.items()}, **planned)
    return plan, [row for rows in measures.values() for row in rows]


def system(name, role, *sets, **measures):
    """A condition of `eval` or `compare`."""
    plan, rows = condition(0, *sets, arm=name, role=role, **measures)
    return plan, [row.model_copy(update={"role": role}) for row in rows]


def edited(made, **fields):
    """The same condition, with these fields set on each benign reply."""
    plan, rows = made
    return plan, [r.model_copy(update=fields) if getattr(r, "set", None) == "benign" else r for r in rows]


def record(plan=(), **fields):
    defaults = {
        "command": "overrefusal sweep example/model --out run",
        "preset": None,
        "setup": SETUP,
        "versions": {"overrefusal": "1.0.0"},
        "hardware": "2 cores",
    }
    return RunRecord(plan=list(plan), **defaults | fields)


def store(folder, *conditions, **fields):
    write_record(folder, record([plan for plan, _ in conditions], **fields))
    append(folder, [row for _, rows in conditions for row in rows])
    return Run(folder)
