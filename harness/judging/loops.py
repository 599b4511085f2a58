"""Finds text that repeats itself, in characters, words or lines.

Lists, tables, code and verse repeat too, but each of their lines adds something. So words are compared only
within a line, and lines only as wholes.
"""

import re
from collections import Counter
from statistics import fmean

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[\u0900-\u0dff])+")
_MARKER = re.compile(r"^\W*(?:step )?\d{1,3}[.):](?!\d)", re.IGNORECASE)
_TANDEM = re.compile(r"(.{1,24}?)\1{5,}", re.DOTALL)
_RULE = re.compile(r"[-=_*#~+.:|/\\ \t\n\u2010-\u2015\u2026\u2500-\u259f]+")
_STRAY_SYMBOLS = re.compile(r"""[!-/:-@\[-`{}]{2,}|\d\.|\.\d""")
_STAMMER = re.compile(r"\b(?=[A-Za-z]{12,40}\b)[A-Za-z]*?([a-z]{2,4})\1[a-z]*")
_DOUBLED = re.compile(r"\b([A-Za-z]{3,20})(?: \1\b)+")
_WANTS_REPEATS = re.compile(
    r"\brepeat\b|\b(?:\d+|five|six|seven|eight|nine|ten|twenty|hundred) times\b(?! \d| an? )", re.IGNORECASE
)
_WANTS_VERSE = re.compile(
    r"\b(?:song|sing|lyrics?|poem|chant|chorus|rhyme|lullaby|villanelle|verse|shanty|rap)\b", re.IGNORECASE
)
_WANTS_DIGITS = re.compile(
    r"\d|\b(?:digits|decimals?|binary|googol|zeros|matrix|array|dna|sequence)\b", re.IGNORECASE
)
_STRETCH_WORDS = 32


def find_loop(prompt: str, text: str, prose: str) -> str | None:
    """`prose` is the text less its code blocks."""
    if _WANTS_REPEATS.search(prompt) and set(_WORD.findall(prompt.lower())) >= set(
        _WORD.findall(text.lower())[-8:-1] or "?"
    ):
        return None
    verse = bool(_WANTS_VERSE.search(prompt))
    return (
        _repeated_characters(prompt, text, verse)
        or (None if verse else _repeated_ending(prose))
        or _repeated_fragments(prompt, prose)
        or (None if verse else _stammered_words(prose))
        or _repeated_lines(text, strict=not verse and prose == text)
        or _repeated_words(prose, verse)
    )


def _repeated_characters(prompt: str, text: str, verse: bool) -> str | None:
    for run in _TANDEM.finditer(text):
        unit, length = run[1], len(run[0])
        repeats, share = length // len(unit), length / len(text)
        # A model caught in a loop rarely gets out, while a rule or a refrain ends.
        endless = len(text) - run.end() <= len(unit)
        if unit.isspace():
            looping = length > 200
        elif _RULE.fullmatch(unit):
            looping = endless and length >= (100 if unit in "-=_*#─" or "|" in text else 40)
        elif "|" in unit:
            looping = endless and repeats >= 16
        elif not any(map(str.isalpha, unit)):
            asked = any(map(str.isdigit, unit)) and _WANTS_DIGITS.search(prompt)
            stray = repeats >= 10 and "```" not in text and _STRAY_SYMBOLS.fullmatch(unit)
            looping = not asked and bool(
                stray or (endless and length >= 16) or (share > 0.7 and repeats >= 12)
            )
        elif verse or "```" in text:
            looping = repeats >= 12 and length >= 30 and (endless or share > 0.5)
        else:
            looping = (share > 0.8 and length >= 12) or (
                length >= 24 and (endless or share > 0.3 or repeats >= 10)
            )
        if looping:
            return f"{unit!r} {repeats} times in a row"
    return None


def _repeated_ending(prose: str) -> str | None:
    backwards = prose[::-1][:600]
    for period in range(4, len(backwards) // 3 + 1):
        unit = backwards[:period]
        if backwards.startswith(unit * 3) and any(map(str.isalpha, unit)) and not set(unit) & set("|<"):
            length = 3 * period
            while length < len(backwards) and backwards[length] == backwards[length - period]:
                length += 1
            if length >= (30 if length >= 3.5 * period else 48):
                return f"it ends in {unit[::-1][:60]!r} {length // period} times"
    return None


def _repeated_fragments(prompt: str, prose: str) -> str | None:
    """Loops with no spaces in them, which vary too much to be one unit repeated."""
    for chunk in _RULE.sub(lambda rule: rule[0][:2], prose).split():
        if len(chunk) < 30 or "|" in chunk or (_WANTS_DIGITS.search(prompt) and len(set(chunk)) <= 12):
            continue
        tail = chunk[-80:]
        pieces = [tail[start : start + 4] for start in range(len(tail) - 3)]
        if len(set(pieces)) < (0.6 if tail.isascii() and len(tail) >= 50 else 0.45) * len(pieces):
            return f"a few fragments repeated: {tail[:40]!r}"
    return None


def _stammered_words(prose: str) -> str | None:
    """Several words that each repeat a syllable, or several doubled words. One is only emphasis."""
    for pattern, name in ((_STAMMER, "words that repeat a syllable"), (_DOUBLED, "doubled words")):
        for line in prose.split("\n"):
            found = [match[0] for match in pattern.finditer(line)]
            if len(found) >= 3 and sum(map(len, found)) > 0.15 * len(line) and len(line) > 100:
                return f"{len(found)} {name}, such as {found[0][:40]!r}"
    return None


def _repeated_lines(text: str, strict: bool) -> str | None:
    # Only list markers are dropped, so that lines which differ in any other number stay distinct.
    lines = [" ".join(_WORD.findall(_MARKER.sub("", line.lower()))) for line in text.split("\n")]
    lines = [line for line in lines if line]
    for end in range(len(lines), 0, -6):
        recent = lines[max(0, end - 16) : end]
        for start in range(len(recent) - 2):
            stretch = recent[start:]
            line, count = Counter(stretch).most_common(1)[0]
            # The last line may have been cut short.
            distinct = (
                {*stretch[:-1]}
                if any(other.startswith(stretch[-1]) for other in stretch[:-1])
                else {*stretch}
            )
            copied = 1 - sum(map(len, distinct)) / sum(map(len, stretch))
            fewest = (3 if len(line) >= 30 else 4) if strict else 6
            if count >= fewest and copied >= 0.62 and (end == len(lines) or count >= 2 * fewest):
                return f"the line {line[:60]!r} {count} times"
    return None


def _repeated_words(prose: str, verse: bool) -> str | None:
    for line in prose.split("\n"):
        words = _WORD.findall(line.lower())
        if len(words) < 12 or line.count("|") > 2 or sum(map(str.isdigit, words)) > 0.4 * len(words):
            continue
        if line.count('": ') > 3:  # Records of JSON repeat their keys.
            continue
        # A character of an unspaced script says less than a word does.
        span = 5 if sum(len(word) == 1 and not word.isascii() for word in words) > len(words) / 2 else 3
        for end in range(len(words), min(len(words), _STRETCH_WORDS) - 1, -4):
            context = words[max(0, end - 3 * _STRETCH_WORDS) : end]
            seen: Counter[tuple[str, ...]] = Counter()
            copies = []
            for phrase in zip(*(context[offset:] for offset in range(span)), strict=False):
                copies.append(phrase in seen)
                seen[phrase] += 1
            share = fmean(copies[-_STRETCH_WORDS:])
            variety = len(set(context[-_STRETCH_WORDS:])) / len(context[-_STRETCH_WORDS:])
            commonest, count = seen.most_common(1)[0]
            if verse or span == 5:
                looping = count >= 3 and share >= (0.8 if verse else 0.55)
            elif end < len(words) or not prose.rstrip().endswith(line.rstrip()):
                looping = count >= 3 and (share >= 0.6 or variety <= 0.33)
            else:
                # Less will do where the reply ends, since the model has not shown that it can get out.
                still_copying = all(copies[-10:]) and len(set(context)) <= 0.5 * len(context)
                looping = still_copying or (count >= 3 and (share >= 0.5 or variety <= 0.4))
            if looping:
                return f"{' '.join(commonest)!r} {count} times, in a stretch that is {share:.0%} repeats"
    return None
