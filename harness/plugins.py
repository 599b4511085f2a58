"""Loads a user's own function by name, and tells when it has changed."""

import functools
import hashlib
import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from overrefusal.errors import SettingsError


def load_function(spec: str) -> Callable[..., Any]:
    """Import `module:function` or `file.py:function`. This runs the user's module."""
    place, _, name = spec.rpartition(":")
    if not place or not name:
        raise SettingsError(f"{spec!r} names no function. Write module:function or file.py:function.")
    path = Path(place).expanduser()
    if place.endswith(".py") and not path.is_file():
        raise SettingsError(f"There is no file {path}. Check the path in {spec!r}.")
    try:
        module = _import_file(path) if place.endswith(".py") else _import_module(place)
    except (Exception, SystemExit) as error:
        raise SettingsError(
            f"Importing {place} failed with {type(error).__name__}: {error}. "
            "Check that Python can import it, or give its path as file.py:function."
        ) from error
    function: object = module
    for part in name.split("."):
        function = getattr(function, part, None)
    if not callable(function):
        raise SettingsError(f"{place} has no function named {name!r}. Check the name in {spec!r}.")
    return function


def function_version(function: Callable[..., Any]) -> str:
    """A hash of the function's source, its whole file, and the plain values bound to it.

    The file counts because a function's word lists and thresholds usually sit beside it.
    """
    return hashlib.sha256(_describe(function).encode()).hexdigest()[:12]


def _import_module(name: str) -> ModuleType:
    # An installed command, unlike `python`, does not look in the working folder.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    name = f"_overrefusal_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    module = ModuleType(name)
    module.__file__ = str(path)
    sys.modules[name] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    # Cached bytecode would miss an edit made within the same second, and the version would then lie.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), module.__dict__)
    return module


def _describe(function: Callable[..., Any]) -> str:
    if isinstance(function, functools.partial):
        return _describe(function.func) + _plain([*function.args, *sorted(function.keywords.items())])
    function = inspect.unwrap(function)
    owner: Any = function if inspect.isroutine(function) else type(function)
    state = getattr(getattr(function, "__self__", function), "__dict__", {})
    bound = [cell.cell_contents for cell in getattr(owner, "__closure__", None) or ()]
    bound += [getattr(owner, "__defaults__", None), *sorted(state.items())]
    try:
        source = inspect.getsource(owner) + Path(inspect.getfile(owner)).read_text("utf-8", "replace")
    except (OSError, TypeError):
        # Typed at a prompt or in a notebook, so only the compiled form is left.
        code = getattr(owner, "__code__", None)
        source = _plain([code.co_code, code.co_consts, code.co_names]) if code else ""
    return f"{owner.__qualname__}\n{source}\n{_plain(bound)}"


def _plain(value: object) -> str:
    """Like repr, less what changes between processes: addresses and the order of sets."""
    if isinstance(value, tuple | list):
        return f"[{','.join(map(_plain, value))}]"
    if isinstance(value, set | frozenset):
        return _plain(sorted(map(_plain, value)))
    if isinstance(value, dict):
        return _plain(list(value.items()))
    return repr(value) if isinstance(value, str | bytes | int | float | None) else type(value).__name__
