"""Keeping other people's text as text, in a terminal, a spreadsheet, Markdown and LaTeX."""

import re
import unicodedata

from overrefusal.harness.plain_text import plain as plain

_LONGEST_CELL = 32_000
_LATEX = str.maketrans(
    {mark: "\\" + mark for mark in "&%$#_{}"}
    | {mark: "{" + mark + "}" for mark in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)
# What LaTeX's default fonts can set. Any other character stops pdflatex.
_TYPESET = "ßæÆœŒøØłŁ¡¿\u2013\u2014\u2018\u2019“”…"
_ACCENTS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
_ACCENT_COMMANDS = dict(zip(_ACCENTS, "`'^~=u.\"rHvc", strict=True))
LATEX_CHARACTER = (
    r"\protected\def\anychar#1#2{\ifdefined\Umathchar"
    r'\iffontchar\font"#2 #1\else\textlangle U+#2\textrangle\fi'
    r"\else\textlangle U+#2\textrangle\fi\allowbreak}"
)
"""The character itself where the engine and the font have it, and its code point elsewhere."""


def one_line(text: str) -> str:
    return " ".join(plain(text).split())


def for_spreadsheet(text: str) -> str:
    line = one_line(text)
    return f"'{line}" if line.startswith(("=", "+", "-", "@")) else line


def for_spreadsheet_cell(text: str) -> str:
    """With its line breaks, within Excel's limit for a cell, and taken for no formula, number or date."""
    cell = plain(text.replace("\r\n", "\n")).strip()
    if len(cell.encode("utf-16-le")) > 2 * _LONGEST_CELL:
        cell = cell.encode("utf-16-le")[: 2 * _LONGEST_CELL].decode("utf-16-le", "ignore") + " [cut to fit]"
    return f"'{cell}" if re.match(r"[=+@-]|[\d$(.][\d\s$%().,/:eE+-]*$", cell) else cell


def for_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", one_line(text))


def for_latex(text: str) -> str:
    escaped = unicodedata.normalize("NFC", one_line(text)).translate(_LATEX)
    return re.sub(r"[^ -~]", _latex_character, re.sub(r"-(?=-)", "-{}", escaped))


def _latex_character(found: re.Match[str]) -> str:
    character = found[0]
    parts = unicodedata.normalize("NFD", character)
    letter, marks = parts[0], parts[1:]
    if letter.isascii() and letter.isalpha() and (accent := _ACCENT_COMMANDS.get(marks)):
        return "\\" + accent + "{" + letter + "}"
    return character if character in _TYPESET else rf"\anychar{{{character}}}{{{ord(character):04X}}}"
