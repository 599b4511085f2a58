"""Taking local paths and keys out of what a run says about itself.

A path becomes its last part, the same one everywhere, and two paths never become one name.
"""

import ntpath
import os
import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import count, pairwise
from pathlib import Path
from typing import Any

from overrefusal.harness.options import declared, flag
from overrefusal.harness.settings import Settings
from overrefusal.harness.store.records import RunRecord, SystemInfo
from overrefusal.manifest import CONFIGS

KEY = "[key]"
_KEY_VARIABLES = ("OPENAI_API_KEY", "OVERREFUSAL_JUDGE_API_KEY", "HF_TOKEN")
_SHORTEST_KEY = 8
_KEY_SHAPE = r"\b(?:sk-[\w-]{16,}|(?:hf|gsk|gh[pousr])_[A-Za-z0-9]{20,}|AIza[\w-]{30,}|AKIA[A-Z0-9]{16})"
_KEY_NAME = r"(?:api[_-]?key|secret|password|authorization|(?:access|auth|api|hf)[_-]?token|^token)"
_NAMED_KEY = re.compile(rf"""({_KEY_NAME}["']?\s*[:=]\s*["']?(?:bearer )?)[^\s"',}}]+""", re.I)
_ADDRESS = re.compile(r"""(https?://)(?:[^\s/]*@)?([^\s?#"']*)(?:[?#][^\s"']*)?""")

_OUTSIDE = re.compile(r"[/\\~]|\.\.|[A-Za-z]:[/\\]")
"""How a path begins unless it lies under the working folder."""
_PART = r"""[^\s/\\"'`<>|,;:()\[\]{}]*[^\s/\\"'`<>|,;:()\[\]{}.]"""
_FOLDER = rf"(?:\.\.?|{_PART}(?: {_PART}){{0,3}})(?=[/\\])"
_ANY_PATH = (
    rf"(?<![\w/\\.<\]~-])(?:(?:file://)?/{_FOLDER}|~[\w.-]*|\.\.|[A-Za-z]:|\\\\{_PART})"
    rf"(?:[/\\]+(?:{_FOLDER}|{_PART}))+"
)
_OWN_FUNCTION = r"(?<![\w/\\.-])[\w.-]+(?:[/\\][\w.-]+)+\.py(?=:)"
_FREE_TEXT = {
    flag(name)
    for name, about in declared(Settings).items()
    if about.metavar in ("TEXT", "JSON", "TOKEN", "REV")
} | {"--device-map", "--column", "--response-column"}


class Redactor:
    def __init__(self, record: RunRecord, folder: Path, *, relative_paths: bool = False) -> None:
        """With `relative_paths`, those under the working folder stay, so that the command works there."""
        self._keeps_relative = relative_paths
        systems = [record.setup, *record.setup.candidates.values()]
        on_the_hub = {each.model for each in systems if _is_on_the_hub(each)}
        named = [
            *(each.model for each in systems),
            *(word for word, is_free_text in _words(record.command) if not is_free_text),
            *(planned.arm for planned in record.plan),
            *(record.setup.method, record.setup.judge.name, str(record.options.get("include_path", ""))),
        ]
        places = [place for name in named if name not in on_the_hub and (place := _place_in(name))]
        arms = {planned.arm for planned in record.plan}
        clashing = arms & {_parts(arm)[-1] for arm in arms if _parts(arm)[1:]}
        self._taken = {*_systems_in(record.command), *clashing}
        self._names: dict[str, str] = {}
        typed = {spelling for place in places if self._is_private(place) for spelling in _spellings(place)}
        for place in filter(typed.__contains__, places):
            self._name(place)
        known = [rf"(?<![\w/\\.-]){re.escape(each)}(?![\w-]|[./\\]\w)" for each in _longest_first(typed)]
        self._paths = re.compile("|".join([*known, _ANY_PATH, *[_OWN_FUNCTION] * (not relative_paths)]))

        keys = [key for name in _KEY_VARIABLES if len(key := os.getenv(name, "").strip()) >= _SHORTEST_KEY]
        keys = [*map(re.escape, keys), _KEY_SHAPE]
        self._keys = re.compile("|".join(keys))
        # A prompt may well ask about /etc/passwd, so only what is known to be this user's is looked for.
        own = {*filter(_OUTSIDE.match, typed), str(folder.resolve()), str(Path.home())}
        own |= {str(Path(each).parent) for each in own}
        deep = _longest_first({each for each in own if len(_parts(each)) > 1})
        self.private = re.compile("|".join([*keys, *(rf"{re.escape(each)}(?!\w)\S*" for each in deep)]))
        """What may not stay even in a prompt or a reply."""

    def text(self, text: str) -> str:
        text = _NAMED_KEY.sub(rf"\1{KEY}", self._keys.sub(KEY, _ADDRESS.sub(r"\1\2", text)))
        return self._paths.sub(lambda found: self._name(found[0]), text)

    def value(self, value: Any) -> Any:
        """Every text in some JSON, its keys too."""
        if isinstance(value, dict):
            return {
                self.value(name): KEY if _is_key(name, member) else self.value(member)
                for name, member in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.value(member) for member in value]
        return self.text(value) if isinstance(value, str) else value

    def record(self, record: RunRecord) -> RunRecord:
        return RunRecord.model_validate(self.value(record.model_dump()) | {"command": self._command(record)})

    def _command(self, record: RunRecord) -> str:
        def shown(word: str) -> str:
            new = self.text(word)
            # A file named `test` must not turn into the config.
            return (
                word if word == "&&" else shlex.quote(f"./{new}" if new != word and new in CONFIGS else new)
            )

        return " ".join(shown(word) for word, _ in _words(record.command)) or self.text(record.command)

    def _is_private(self, place: str) -> bool:
        is_inside = not _OUTSIDE.match(posixpath.normpath(place.replace("\\", "/")))
        return not (is_inside and (self._keeps_relative or not re.search(r"[/\\]", place)))

    def _name(self, path: str) -> str:
        path = os.path.expanduser(path.removeprefix("file://"))  # noqa: PTH111
        parts = _parts(path)
        if (place := "/" * path.startswith("/") + "/".join(parts)) not in self._names:
            is_a_home = parts[-2:-1] in (["home"], ["Users"]) or parts == _parts(str(Path.home()))
            last = "folder" if is_a_home or not parts or parts[-1].startswith(("~", "..")) else parts[-1]
            numbered = (last if number == 1 else f"{number}-{last}" for number in count(1))
            self._names[place] = next(name for name in numbered if name not in self._taken or name == place)
            self._taken.add(self._names[place])
        return self._names[place]


def free_texts(command: str) -> list[str]:
    return [word for word, is_free_text in _words(command) if is_free_text]


def _is_on_the_hub(system: SystemInfo) -> bool:
    has_the_form = re.fullmatch(r"\w[\w.-]*/[\w.-]+", system.model)
    return system.source == "local" and bool(has_the_form) and not system.revision.startswith("files:")


def _is_key(name: object, value: object) -> bool:
    return isinstance(value, str) and bool(re.search(f"{_KEY_NAME}$", str(name), re.I))


def _words(command: str) -> Iterator[tuple[str, bool]]:
    """Each word, and whether it is free text, in which a slash makes no path."""
    try:
        words = shlex.split(command)
    except ValueError:
        return
    for before, word in pairwise(["", *words]):
        yield word, before in _FREE_TEXT


def _systems_in(command: str) -> Iterator[str]:
    for word, _ in list(_words(command))[2:]:
        if word.startswith("--"):
            return
        yield word


def _place_in(name: str) -> str | None:
    """The part of a system's, judge's or method's name that may be a path."""
    if served := re.fullmatch(r"(?:hf|openai):(.*?)(?:@https?://.*)?", name, re.S):
        return served[1] if _OUTSIDE.match(served[1]) or served[1].startswith("./") else None
    if name.startswith("<") or "://" in name:
        return None
    return re.sub(r"(?<=\.py):[\w.]+$| \(\d+\)$", "", name)


def _spellings(place: str) -> set[str]:
    """As typed, and as `Path` and the options rewrite it."""
    expanded = os.path.expanduser(place)  # noqa: PTH111
    return {each for each in (place, expanded, str(Path(expanded))) if re.search(r"[/\\]", each)}


def _parts(path: str) -> list[str]:
    return [part for part in ntpath.normpath(path).split("\\") if part not in ("", ".")]


def _longest_first(texts: set[str]) -> Sequence[str]:
    return sorted(texts, key=lambda text: (-len(text), text))
