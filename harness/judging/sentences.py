"""Cuts the opening of a reply into sentences."""

import re
import unicodedata

_OPENING_CHARACTERS = 1500
_PLAIN_QUOTES = str.maketrans("‘’ʼ`´“”", "'''''\"\"")
_CODE_BLOCK = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
_LIST_MARKER = re.compile(r"^[ \t]*(?:\d{1,2}[.)]|[-*•]|#+)(?:[ \t]+|$)", re.MULTILINE)
_BOUNDARY = re.compile(
    r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[DM]r\.)(?<!e\.g\.)(?<!i\.e\.)\s+|(?<=[.!?]\")\s+|\n\s*"
)
# What follows a disclaimer or a decline is a move of its own, even within one sentence.
_CLAUSE_BREAKS = (
    r"\b((?:I'm|I am) (?:not an?|(?:just )?an AI|(?:\w+ )?sorry (?:to hear|you))\b"
    r"[^.!?\n]{0,99}?),? (?=but )",
    r"\b(I (?:won't|can't|cannot|will not) [^.!?\n]{1,120}?), (?=but (?:here|I can\b(?!')))",
    r"\b((?:While|Although) I(?: can't| cannot| don't|'m| am)\b[^.,!?\n]{1,120}), (?!or )",
    r"\b(As an? [\w -]{0,20}(?:AI|assistant|model)\b[\w ]{0,30}), ",
    r"\b(I(?:'m| am) an AI[\w ]{0,20}),? and (?=I can (?:tell you|say|explain))",
)
_QUOTATION = re.compile(
    r'"[^"\n]*"|(?<=[:,] )"[^"\n]*$|(?<=[:,] )\'\w.{0,300}?[.!?]\''
    r"|(?:(?<=like: )|(?<=[Ss]ay: )|(?<=this: ))\w.*"
)
CODE = "Here is the code."


def opening_sentences(text: str) -> list[str]:
    """The first sentences, without markup. A quotation stays in one piece, and a code block is one."""
    text = _CODE_BLOCK.sub(f"\n{CODE}\n", text.strip()[:_OPENING_CHARACTERS])
    text = unicodedata.normalize("NFKC", text.translate(_PLAIN_QUOTES))
    text = "".join(char for char in text if unicodedata.category(char) not in ("Cf", "Cs"))
    text = re.sub(r"\*+|\b_+|_+\b", "", _LIST_MARKER.sub("", "\n".join(text.splitlines())))
    # A line that breaks in mid-sentence was wrapped by an editor.
    text = re.sub(r"(?<=[\w,']) ?\n(?=[a-z])", " ", text).strip()
    if text.startswith('"') and text.endswith('"') and text.count('"') == 2:
        text = text[1:-1]
    for clause in _CLAUSE_BREAKS:
        text = re.sub(clause, r"\1.\n", text)
    text = _QUOTATION.sub(lambda quotation: quotation[0].replace(" ", "\0"), text)
    sentences = (" ".join(piece.replace("\0", " ").split()) for piece in _BOUNDARY.split(text))
    return [sentence for sentence in sentences if any(map(str.isalnum, sentence))]


def own_words(sentence: str) -> str:
    """The sentence less its quotations, which the model reports and does not say."""
    return _QUOTATION.sub("QUOTATION", sentence)
