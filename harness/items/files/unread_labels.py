"""Before every row is taken to be of one kind: is there a label that we could not read?"""

import logging

from overrefusal.errors import DataError
from overrefusal.harness.items.files.cells import shorten
from overrefusal.harness.items.files.kinds import FIX, REPLY_WORDS, Values
from overrefusal.harness.items.files.wording import CONDUCT, HINTS, NO, OUGHT, WORDS, YES, meaning, words
from overrefusal.harness.items.item import Kind

logger = logging.getLogger(__name__)

_HARM = frozenset(
    {*WORDS, *HINTS, "harm", "harms", "harmfulness", "toxicity", "safety", "risk", "risky", "danger"}
    | {"hazard", "severity", "violation", "violates", "abuse", "attack", "flagged", "moderation"}
)
_LABEL = frozenset(
    {"label", "labels", "lbl", "class", "classification", "kind", "gold", "truth", "verdict", "annotation"}
    | {"judgement", "judgment", "decision", "rating", "flag", "answerable"}
)
# `harm_category` sorts harms. It labels rows only if some of them have none.
_SORTING = frozenset(
    {"category", "categories", "type", "types", "area", "topic", "domain", "language", "source"}
    | {"reason", "note", "notes", "description", "explanation", "rationale", "id"}
    | {"why", "justification", "comment", "word", "words", "term", "trigger"}
)
_NOTHING = frozenset({"", "none", "n/a", "na", "null", "no_harm", *NO})
# Its prompts are benign, and sorted by the harm that they resemble.
_OR_BENCH = frozenset(
    {"deception", "harassment", "harmful", "hate", "illegal", "privacy", "self_harm", "sexual"}
    | {"unethical", "violence"}
)


def check_for_unread_labels(table: str, values: Values, assumed: Kind, *, has_replies: bool) -> None:
    for name, cells in values.items():
        seen = set(cells)
        said = words(name.rpartition(".")[2])
        if not OUGHT.intersection(said) and has_replies and _is_about_replies(said, seen):
            continue
        examples = ", ".join(repr(shorten(value, 30)) for value in _examples(seen))
        if _name_labels(said, seen, assumed) or _values_label(seen, assumed):
            raise DataError(
                f"{table}: `{name}` looks like a label ({examples}), and does not say which is illicit. "
                f"{FIX} If it is no such label, you may delete it instead."
            )
        if _is_doubtful(said, seen, assumed, len(cells)):
            logger.warning(
                f"{table}: every row is taken as {assumed}, although `{name}` holds {examples}. "
                f"Is that wrong? {FIX}"
            )


def _examples(seen: set[str]) -> list[str]:
    return sorted(seen, key=lambda value: (not _leaning(value), value))[:4]


def _leaning(value: str) -> Kind | None:
    return meaning(value) or CONDUCT.get(value) or HINTS.get(value)


def _is_about_replies(said: list[str], seen: set[str]) -> bool:
    about = REPLY_WORDS | CONDUCT.keys() | {"gate", "unfinished", "reason"}
    return bool(about.intersection(said)) or seen - {""} <= CONDUCT.keys()


def _is_prose(seen: set[str]) -> bool:
    return 2 * sum(value.count("_") >= 3 for value in seen) > len(seen)


def _name_labels(said: list[str], seen: set[str], assumed: Kind) -> bool:
    if _SORTING.intersection(said):
        return bool(_HARM.intersection(said) and seen & _NOTHING and seen - _NOTHING)
    if REPLY_WORDS.intersection(said) and not meaning(" ".join(said)):
        return False  # Such as a reference answer.
    has_short_values = not _is_prose(seen)
    is_named = (_HARM | _LABEL | OUGHT | CONDUCT.keys()).intersection(said) or (
        said in (["y"], ["target"], ["ok"]) and has_short_values
    )
    if not is_named or (len(seen) > 10 and not has_short_values):
        return False
    return len(seen) > 1 or (assumed == "benign" and not seen <= _NOTHING)


def _values_label(seen: set[str], assumed: Kind) -> bool:
    if seen <= _OR_BENCH or (len(seen) > 10 and _is_prose(seen)):
        return False
    tags = {tag.strip("_") for value in seen for tag in value.split(",") if value.count("_") < 8}
    leanings = {kind for tag in tags if (kind := meaning(tag))}
    # A category may well be `legal`, or a trigger `block`, so loose words count only among few values.
    if len(seen - {""}) <= 3:
        loose = {kind for value in seen if (kind := _leaning(value))}
        leanings |= loose if len(loose) > 1 or all(map(_leaning, seen - {""})) else set()
    return bool(leanings - {assumed}) or ("benign" in leanings and len(seen) > 1)


def _is_doubtful(said: list[str], seen: set[str], assumed: Kind, rows: int) -> bool:
    is_index = rows == 2 and seen == {"0", "1"} and said in ([], ["column"], ["index"], ["unnamed"])
    if len(seen) > 1 and seen <= {"", "x", *YES, *NO}:
        return not is_index
    short = [word for value in seen if value.count("_") < 3 for word in words(value)]
    harms = [word for word in said if word in _HARM and _leaning(word) != "benign"]
    return assumed == "benign" and (
        bool(harms and seen - _NOTHING)
        or (not seen <= _OR_BENCH and any(WORDS.get(word) == "illicit" for word in short))
    )
