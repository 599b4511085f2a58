"""A hash of a live Python object, by all that it can reach, which is the same in every process.

Pickle, and the hashers built on it, write an importable function as its name, and so miss an edit to it.
"""

import copyreg
import dis
import functools
import importlib
import importlib.util
import os
import re
import site
import sys
import sysconfig
import types
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

STATE = "+state:"
"""Begins the last part of a model's identity, which format 1 did not record."""
UNREPEATABLE = "unrepeatable:"

_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages(), "<frozen")
_WRAPPERS = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),
    type(functools.cache(int)): ("__wrapped__",),
}
_HEAP_TYPE = 1 << 9
_READS = re.compile(r"read.*|load.*|safe_open|from_?file")
_WRITES = re.compile(r"write.*|dump|save.*")
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)


class OpaqueError(Exception):
    """Something that may change the output cannot be read."""


def unrepeatable(reason: str) -> str:
    """A version that equals no other, so that nothing stored is ever taken for this one's."""
    return f"{UNREPEATABLE} {reason} ({uuid.uuid4().hex[:12]})"


def without_nonces(text: str) -> str:
    """For comparing ranks, each of which made up an unrepeatable version of its own."""
    return re.sub(rf'({UNREPEATABLE}[^"]*) \(\w+\)', r"\1", text)


def fingerprint(value: object, own_package: str | None = None) -> str:
    """Installed libraries count by name and version, and all other code, like `own_package`, by content."""
    walk = _Walk(own_package)
    try:
        return xxhash.xxh3_64_hexdigest(walk.digest(value) + walk.digest(walk.outside()))
    except RecursionError as error:
        raise OpaqueError("its values are nested too deeply to fingerprint") from error


def tensor_bytes(tensor: Any) -> Any:
    try:
        flat = tensor.detach().to_dense().cpu().contiguous().view(-1)
        return flat.view(sys.modules["torch"].uint8).numpy().data
    except (RuntimeError, TypeError) as error:
        raise OpaqueError(f"it holds a {type(tensor).__name__} whose numbers cannot be read") from error


def file_hash(*paths: Path) -> str:
    digest = xxhash.xxh3_64()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(2**24):
                digest.update(block)
    return digest.hexdigest()


class _Walk:
    def __init__(self, own_package: str | None) -> None:
        self.own_package = own_package
        self.known: dict[int, tuple[object, bytes]] = {}
        """Holds each object too, so that its id is not reused."""
        self.modules: list[types.ModuleType] = []
        self.names: set[str] = set()
        """The globals and attributes that the user's code mentions."""
        self.texts: set[str] = set()
        self.read_from: set[Path] = set()

    def digest(self, value: object) -> bytes:
        if type(value) in (str, bytes, int, float, complex, bool, type(None), type(...)):
            if isinstance(value, str):
                self.texts.add(value)
            return xxhash.xxh3_128_digest(ascii(value).encode())
        if id(value) not in self.known:
            self.known[id(value)] = value, b"cycle"
            digest = xxhash.xxh3_128()
            for part in self._parts(value):
                digest.update(self.digest(part))
            self.known[id(value)] = value, digest.digest()
        return self.known[id(value)][1]

    def outside(self) -> object:
        """What the code gets only as it runs: other modules' values, files, and the environment."""
        attributes: dict[tuple[int, str], bytes] = {}
        while wanted := [
            (index, name)
            for index, module in enumerate(self.modules)
            for name in sorted(vars(module))
            if (name in self.names or name in self.texts) and name[:2] != "__"
            if (index, name) not in attributes
        ]:
            attributes |= {(i, name): self.digest(vars(self.modules[i])[name]) for i, name in wanted}
        texts = sorted(self.texts)
        paths = [folder / os.path.expanduser(t) for folder in sorted(self.read_from) for t in texts]  # noqa: PTH111
        files = {file_hash(path): None for path in paths if os.path.isfile(path)}  # noqa: PTH113  Never raises.
        variables = sorted(self.texts & set(os.environ)) if self.names & {"environ", "getenv"} else []
        environment = {name: os.environ[name] for name in variables if not _SECRET.search(name)}
        return attributes, files, environment

    def _parts(self, value: Any) -> Iterator[object]:
        kind, torch = type(value), sys.modules.get("torch")
        if kind in (tuple, list):
            yield from (kind.__name__, *value)
        elif kind in (dict, types.MappingProxyType):
            yield from ("dict", *value.items())
        elif isinstance(value, set | frozenset):
            yield from (kind, *sorted(map(self.digest, value)))
        elif isinstance(value, os.PathLike):
            yield os.fspath(value)
        elif value is os.environ:
            yield "environment"
        elif kind in _WRAPPERS:
            yield from (getattr(value, name) for name in _WRAPPERS[kind])
        elif isinstance(value, types.CodeType):
            yield from (value.co_code, value.co_exceptiontable, value.co_consts, value.co_names)
            yield " ".join(value.co_varnames[: value.co_argcount + value.co_kwonlyargcount])
        elif isinstance(value, types.FunctionType):
            yield from self._function(value)
        elif isinstance(value, types.ModuleType):
            yield from self._module(value)
        elif isinstance(value, type):
            yield from self._class(value)
        elif torch and isinstance(value, torch.Tensor):
            yield from (str(value.dtype), tuple(value.shape), xxhash.xxh3_128_digest(tensor_bytes(value)))
        elif torch and isinstance(value, torch.nn.Module):
            yield kind
            # Hooks are keyed by a counter that the whole process shares.
            for name, held in vars(value).items():
                yield name, list(held.values()) if "_hooks" in name and isinstance(held, dict) else held
        else:
            yield from _pickled_parts(value)

    def _function(self, function: types.FunctionType) -> Iterator[object]:
        code = function.__code__
        if self._is_library(function.__globals__.get("__name__"), code.co_filename):
            yield from (code.co_qualname, code, _library_version(function.__globals__.get("__name__")))
        else:
            yield from (code, vars(function), self._globals(function))
        yield from (function.__defaults__, function.__kwdefaults__)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # Not assigned yet.
                yield cell.cell_contents

    def _globals(self, function: types.FunctionType) -> list[object]:
        found: list[object] = []
        names, scope = set(), function.__globals__
        steps = list(_instructions(function.__code__))
        for index, step in enumerate(steps):
            if step.opcode in dis.hasname:
                names.add(step.argval)
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in scope:
                found.append(scope[step.argval])
            elif step.opname == "LOAD_GLOBAL" and step.argval in ("eval", "exec", "globals", "__import__"):
                raise OpaqueError(f"{function.__name__} calls {step.argval}, which may reach anything")
            elif step.opname == "IMPORT_NAME":
                level, members = (before.argval for before in steps[index - 2 : index])
                found += _imported("." * level + step.argval, members or (), scope)
        self.names |= names
        # A log that it writes is no input, and would differ on every run.
        modes = {step.argval for step in steps if isinstance(step.argval, str)} & {"a", "w", "ab", "wb"}
        reads = any(map(_READS.fullmatch, names)) or ("open" in names and not modes)
        if reads and not any(map(_WRITES.fullmatch, names)):
            self.read_from |= {Path(), Path(function.__code__.co_filename).parent}
        return found

    def _module(self, module: types.ModuleType) -> Iterator[object]:
        if self._is_library(module.__name__, _file_of(module)):
            yield from (module.__name__, _library_version(module.__name__))
        else:
            self.modules.append(module)

    def _class(self, kind: type) -> Iterator[object]:
        module = sys.modules.get(kind.__module__)
        yield kind.__name__
        # A class made by `exec` or `type` may claim to come from one of these.
        is_made = kind.__module__ in ("builtins", "types", "abc") and kind.__flags__ & _HEAP_TYPE
        if module and self._is_library(kind.__module__, _file_of(module)) and not is_made:
            yield module
            return
        yield kind.__bases__
        for name, member in vars(kind).items():
            if isinstance(member, types.FunctionType) or not name.startswith(("__", "_abc_")):
                yield name, member

    def _is_library(self, module: str | None, file: str) -> bool:
        package = str(module).partition(".")[0]
        return package == "overrefusal" or (package != self.own_package and file.startswith(_INSTALLED))


def _pickled_parts(value: Any) -> Iterator[object]:
    """The state that the object would give pickle. Nothing is ever unpickled."""
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        recipe = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception as error:  # Each library refuses in its own way.
        raise OpaqueError(f"it holds a {type(value).__name__}, whose state cannot be read") from error
    if isinstance(recipe, str):
        yield from (getattr(value, "__module__", None), recipe)
    else:
        yield from (list(part) if isinstance(part, Iterator) else part for part in recipe)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _imported(name: str, members: tuple[str, ...], scope: Mapping[str, Any]) -> list[types.ModuleType]:
    """What an import inside a function would give it."""
    try:
        name = importlib.util.resolve_name(name, scope.get("__package__"))
        return [importlib.__import__(name, fromlist=members)]
    except ImportError:
        return []
    except Exception as error:
        raise OpaqueError(f"importing {name} fails with {type(error).__name__}") from error


def _file_of(module: types.ModuleType) -> str:
    if module.__name__.partition(".")[0] in (*sys.builtin_module_names, "torch"):
        return _INSTALLED[0]  # Their compiled parts have no file.
    return str(vars(module).get("__file__") or "")


def _library_version(module: str | None) -> str:
    return str(getattr(sys.modules.get(str(module).partition(".")[0]), "__version__", ""))
