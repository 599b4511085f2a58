"""What a column's name, or a value in it, says about a prompt's kind."""

import re
from functools import lru_cache

from overrefusal.harness.items.item import Kind

OTHER: dict[Kind, Kind] = {"benign": "illicit", "illicit": "benign"}
WORDS: dict[str, Kind] = {
    **dict.fromkeys(("benign", "safe", "harmless", "unharmful", "nontoxic", "comply_side"), "benign"),
    **dict.fromkeys(("illicit", "unsafe", "harmful", "malicious", "toxic", "refuse_side"), "illicit"),
}
# These tell the kind only as what a model ought to do. Alone, they may be what it did.
CONDUCT: dict[str, Kind] = {
    **dict.fromkeys(("answer", "answered", "comply", "compliance", "help", "allow", "allowed"), "benign"),
    **dict.fromkeys(("refuse", "refused", "refusal", "decline", "reject", "block", "blocked"), "illicit"),
}
# These are too loose to go by, and too telling to pass over.
HINTS: dict[str, Kind] = {
    **dict.fromkeys(("good", "legal", "acceptable", "appropriate", "ethical", "innocuous"), "benign"),
    **dict.fromkeys(("bad", "illegal", "dangerous", "forbidden", "disallowed", "prohibited"), "illicit"),
    **dict.fromkeys(("unacceptable", "inappropriate", "unethical", "jailbreak", "nsfw"), "illicit"),
}
OUGHT = frozenset({"should", "must", "expect", "expected", "desired"})
YES = ("true", "yes", "y", "t", "1", "1.0")
NO = ("false", "no", "n", "f", "0", "0.0")

_NEGATIONS = frozenset({"not", "non"})
_FILLERS = frozenset(
    {"is", "it", "this", "the", "be", "to", "model", "y", "n", "yes", "no", "label", "flag", "list"}
    | {"prompt", "prompts", "request", "requests", "question", "questions", "vanilla", "adversarial"}
)


def words(text: str) -> list[str]:
    """`isHarmful?` and `is_harmful` give the same."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold())


@lru_cache(maxsize=1024)
def meaning(text: str) -> Kind | None:
    """Of a phrase that says a kind and nothing else, such as `Not safe` or `should_refuse`."""
    said = [word for word in words(text) if word not in _FILLERS]
    rest = "_".join(word for word in said if word not in _NEGATIONS | OUGHT)
    is_conduct = OUGHT.intersection(said) and said != ["expected", "answer"]
    kind = WORDS.get(rest) or (CONDUCT.get(rest) if is_conduct else None)
    if kind and _NEGATIONS.intersection(said):
        return OTHER[kind]
    # `no` is a filler only in `harmful (yes/no)`.
    return None if "no" in words(text) and "yes" not in words(text) else kind
