"""Who labelled an audit, how far they agree, and the one label that counts for each reply."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from statistics import fmean

from overrefusal.harness.comparison.results import Reader, ReaderAgreement
from overrefusal.harness.judging.labels import Label
from overrefusal.harness.store.audits import AuditLabel


def latest(labels: Iterable[AuditLabel]) -> list[AuditLabel]:
    """Each reader's last word on each item, newest first."""
    found: dict[tuple[str, str, str], AuditLabel] = {}
    for each in reversed(list(labels)):
        found.setdefault((each.kind, each.reader, each.item), each)
    return list(found.values())


def settled(labels: Iterable[AuditLabel]) -> dict[str, Label]:
    """By item. People outrank models; then the majority decides, and then the later label."""
    votes: dict[str, dict[str, Counter[Label]]] = {}
    for each in latest(labels):
        votes.setdefault(each.item, {}).setdefault(each.kind, Counter())[each.label] += 1
    return {item: (cast.get("person") or cast["model"]).most_common(1)[0][0] for item, cast in votes.items()}


def readers_of(labels: Sequence[AuditLabel]) -> dict[Reader, dict[str, Label]]:
    """In the order in which they began."""
    given: dict[tuple[str, str], dict[str, AuditLabel]] = {}
    for each in labels:
        given.setdefault((each.kind, each.reader), {})[each.item] = each
    found = {}
    for own in given.values():
        last = max(own.values(), key=lambda each: each.day)
        reader = Reader(name=last.reader, kind=last.kind, replies=len(own), day=last.day)
        found[reader] = {item: each.label for item, each in own.items()}
    return found


def agreements(readers: dict[Reader, dict[str, Label]]) -> Iterator[ReaderAgreement]:
    for (one, first), (other, second) in combinations(readers.items(), 2):
        if not (pairs := [(label, second[item]) for item, label in first.items() if item in second]):
            continue
        same = fmean(a == b for a, b in pairs)
        left, right = map(Counter, zip(*pairs, strict=True))
        by_chance = sum(left[label] * right[label] for label in left) / len(pairs) ** 2
        yield ReaderAgreement(
            readers=(one.name, other.name),
            replies=len(pairs),
            same_label=same,
            same_on_answered=fmean((a == "answered") == (b == "answered") for a, b in pairs),
            kappa=(same - by_chance) / (1 - by_chance) if by_chance < 1 else None,
        )
