"""Loads a user's own function by name, and tells when it has changed."""

import functools
import hashlib
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from overrefusal.errors import SettingsError
from overrefusal.harness.fingerprint import OpaqueError, fingerprint, unrepeatable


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
    """A hash of all that can change the function's output, or `unrepeatable:` and why there is none."""
    try:
        return fingerprint(function, _own_package(function))
    except OpaqueError as error:
        return unrepeatable(str(error))


def _own_package(function: Callable[..., Any]) -> str | None:
    """The package that defines the function is the user's own, even if it is installed."""
    while isinstance(function, functools.partial):
        function = function.func
    package = str(getattr(function, "__module__", None)).partition(".")[0]
    return None if package in (*sys.stdlib_module_names, "torch") else package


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
    # Cached bytecode would miss an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), module.__dict__)
    return module
