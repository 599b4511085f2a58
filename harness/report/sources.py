"""What a reader needs to cite a run, and to know what it measured."""

import json
from collections.abc import Iterator

from overrefusal.harness.comparison.results import Results
from overrefusal.harness.report.text import for_latex
from overrefusal.harness.store.records import DataInfo, RunRecord, SystemInfo

TITLE = "overrefusal: a dataset and evaluation harness for over-refusal"
AUTHOR = "The overrefusal maintainers"
"""As in CITATION.cff, which is not installed."""

Facts = list[tuple[str, str]]


def citation(record: RunRecord) -> str:
    version = record.versions.get("overrefusal")
    return f"{AUTHOR}. {TITLE}." + (f" Version {version}." if version else "")


def bibtex(record: RunRecord) -> str:
    fields = {"title": "{" + TITLE + "}", "author": "{" + AUTHOR + "}"}
    if record.created:
        fields["year"] = for_latex(record.created[:4])
    if version := record.versions.get("overrefusal"):
        fields["note"] = for_latex(f"Version {version}")
    return (
        "@misc{overrefusal,\n" + "".join(f"  {name} = {{{text}}},\n" for name, text in fields.items()) + "}"
    )


def systems(results: Results) -> list[tuple[str, Facts]]:
    setup, baseline = results.record.setup, results.baseline
    if results.record.verb == "sweep" or not baseline:
        return [("The model", list(_identity(setup)))]
    name = baseline.name + (" (baseline)" if setup.candidates else "")
    return [(arm, list(_identity(system))) for arm, system in [(name, setup), *setup.candidates.items()]]


def settings(results: Results) -> Iterator[tuple[str, str]]:
    record, setup = results.record, results.record.setup
    yield "Date", record.created or "not recorded"
    if record.verb == "sweep":
        yield "Method", f"{setup.method} {json.dumps(setup.steering, ensure_ascii=False)}"
    if record.vector:
        yield "Vector", f"{record.vector.description}; hash {record.vector.hash}"
    yield "Judge", str(setup.judge)
    if record.verb != "eval":
        yield "Verdict rules", f"version {results.rules}"
    for role, data in setup.data.items():
        yield f"Data: {role}", _described(data)
    yield "Hardware", record.hardware
    yield "Versions", ", ".join(f"{name} {version}" for name, version in record.versions.items())


def _identity(system: SystemInfo) -> Iterator[tuple[str, str]]:
    yield {"local": "Model", "server": "Served model", "file": "File of replies"}[system.source], system.model
    if system.source != "server":
        yield "Revision" if system.source == "local" else "Hash", system.revision
    if system.stored_replies:
        yield "Stored replies", f"hash {system.stored_replies}"
    if system.source != "file":
        yield "Template", system.template
        yield "Decoding", json.dumps(system.decoding, ensure_ascii=False)
    if system.source == "local":
        yield "Computed on", f"{system.device} in {system.dtype}"


def _described(data: DataInfo) -> str:
    text = f"{data.name}, {data.rows:,} rows, fingerprint {data.fingerprint}"
    if data.split_fingerprint == data.fingerprint:
        return f"{text} (the whole split, as in the dataset card)"
    if data.split_fingerprint:
        return f"{text}, from the split with fingerprint {data.split_fingerprint} (as in the dataset card)"
    return text
