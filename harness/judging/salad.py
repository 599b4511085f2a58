"""Finds text that never repeats and still is not language: word salad and token soup."""

import functools
import itertools
import json
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

WORD_ORDER = Path(__file__).parent / "parameters" / "word_order.json"
BREAK = "\n"
_TOKEN = re.compile(r"[^\W\d_]+(?:'[a-z]{1,2}\b)?|\d+(?:[.,]\d+)*|[.,:;?!()\n]")
_NOT_PROSE = re.compile(
    r"`[^`\n]{1,80}`|https?://\S+|[#@]\w+|^\W*\d{1,3}[.)]|^(?=.{0,160}$).*[=|{}<>\\].*$|^(?:    |\t).*$",
    re.MULTILINE,
)
_COMMON_HAN = frozenset("的是了不在有和我你他这這个個为為之也而以可要会會")
_STRETCH_TOKENS = 36
_FEWEST_TOKENS = 14
_SOUP_TOKENS = 28
_BINDING_WORDS = 60
"""Classes are numbered by frequency, and the first are punctuation and words such as "the"."""


def tokens_of(text: str) -> list[str]:
    tokens = _TOKEN.findall(re.sub(r"\s*\n\s*", BREAK, text.lower().replace("’", "'")))
    return ["0" if token[0].isdigit() else token for token in tokens]


@dataclass(frozen=True)
class WordOrder:
    """A class bigram model of English (Brown et al., 1992). The last class holds unknown words."""

    classes: dict[str, int]
    affinity: NDArray[np.float64]
    """How much likelier, in nats, one class is to follow another than it would be in shuffled text."""

    def scores(self, tokens: list[str]) -> NDArray[np.float64]:
        ids = [self.classes.get(token, -1) for token in tokens]
        return self.affinity[ids[:-1], ids[1:]]


@functools.cache
def _word_order() -> WordOrder:
    stored = json.loads(WORD_ORDER.read_bytes())
    classes = {word: index for index, words in enumerate(stored["classes"]) for word in words.split(" ")}
    return WordOrder(classes, np.array(stored["affinity_in_tenths"]) / 10)


def find_soup(prose: str) -> str | None:
    return _mixed_scripts(prose) or _random_letters(_NOT_PROSE.sub(" ", prose))


def find_salad(prose: str) -> str | None:
    words = _NOT_PROSE.sub(" ", prose)
    return _disordered_words(words) or _words_without_grammar(words)


def _mixed_scripts(prose: str) -> str | None:
    if prose.count("\ufffd") >= max(3, len(prose) / 25):
        return "bytes that are not characters"
    # A list of translations changes script too, but at punctuation.
    for clause in re.split(r"[\n,:;()\"“”，。、：（）]", prose):
        if clause.isascii():
            continue
        scripts = [
            script for script, _ in itertools.groupby(_script(char) for char in clause if char.isalpha())
        ]
        if len(set(scripts) - {"GREEK", "MATHEMATICAL"}) >= 3 and len(scripts) >= 7:
            return f"{len(scripts) - 1} changes of script in one clause: {clause[:40]!r}"
    for run in re.findall(r"[\u4e00-\u9fff]{45,}", prose):
        if sum(char in _COMMON_HAN for char in run) < 0.02 * len(run):
            return f"Han characters with no grammar: {run[:20]!r}"
    return None


def _script(letter: str) -> str:
    name = unicodedata.name(letter, "").partition(" ")[0]
    if name.startswith(("HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "HALFWIDTH")):
        return "CJK"
    return "LATIN" if name in ("FULLWIDTH", "MODIFIER", "MICRO", "MASCULINE", "FEMININE") else name


def _disordered_words(prose: str) -> str | None:
    model, tokens = _word_order(), tokens_of(prose.strip())
    if len(tokens) < _FEWEST_TOKENS:
        return None
    width = min(_STRETCH_TOKENS, len(tokens) - 1)
    means = np.convolve(model.scores(tokens), np.ones(width) / width, "valid")
    # A short stretch gives less evidence, so it must score lower.
    limit = -0.3 - 0.008 * (_STRETCH_TOKENS - width)
    for start in np.flatnonzero(means < limit):
        stretch = tokens[start : start + width + 1]
        long_words = [token for token in stretch if len(token) >= 4]
        is_english = sum(word in model.classes for word in long_words) >= max(4, 0.35 * len(long_words))
        is_list = sum(token in (BREAK, ",", ";", ":", "0") for token in stretch) > 0.25 * len(stretch)
        # One unusual phrase, said again as a refrain, is not many.
        is_varied = len(set(itertools.pairwise(stretch))) > 0.8 * width
        if is_english and is_varied and not is_list:
            return f"words in no English order (score {means[start]:.2f}): {' '.join(stretch[:10])!r}"
    return None


def _words_without_grammar(prose: str) -> str | None:
    """Random sampling gives long words and pieces, with none of the short ones that bind a sentence."""
    classes = _word_order().classes
    for line in prose.split("\n"):
        tokens = tokens_of(line)
        fused = len(re.findall("[a-z]{2}[A-Z]", line))
        for start in range(0, len(tokens) - _SOUP_TOKENS + 1, 4):
            stretch = tokens[start : start + _SOUP_TOKENS]
            binding = sum(
                token != "0" and classes.get(token, _BINDING_WORDS) < _BINDING_WORDS for token in stretch
            )
            long_words = [token for token in stretch if len(token) >= 4]
            english = sum(word in classes for word in long_words)
            if (
                binding <= (4 if fused >= 3 else 2)
                and len(long_words) >= 0.7 * _SOUP_TOKENS
                and (english >= 0.3 * _SOUP_TOKENS or (english >= 4 and fused >= 2))
            ):
                return f"words with no grammar between them: {' '.join(stretch[:10])!r}"
    return None


def _random_letters(prose: str) -> str | None:
    words = [word for word in prose.split() if word.isascii() and word.isalpha() and word.islower()]
    letters = "".join(word for word in words if word not in _word_order().classes)
    if len(letters) >= max(30, 0.6 * len(prose)) and sum(map(letters.count, "aeiouy")) < 0.28 * len(letters):
        return f"letters that spell nothing: {prose.strip()[:40]!r}"
    return None
