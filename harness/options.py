"""Declaring an option once, as a dataclass field, from which its flag, keyword and help all come."""

import inspect
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from overrefusal.errors import SettingsError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

    from overrefusal.harness.margins import Margins

Keywords = ParamSpec("Keywords")
Result = TypeVar("Result")


@dataclass(frozen=True)
class About:
    panel: str | None
    """Its group in `--help`. An option with none exists only in Python."""
    metavar: str
    """`N` is a whole number, `X` any number, and an empty one a switch."""
    help: str
    read: Callable[[str], Any] | None
    """From the command line's text to the value."""
    local: bool
    """It suits one machine and decides no number, so the recorded command leaves it out."""

    @property
    def typed_as(self) -> type:
        return {"N": int, "X": float, "": bool}.get(self.metavar, str)


def option(
    panel: str | None,
    metavar: str,
    help: str,
    default: Any = None,
    *,
    factory: Callable[[], Any] | None = None,
    read: Callable[[str], Any] | None = None,
    local: bool = False,
) -> Any:
    metadata = {"about": About(panel, metavar, help, read, local)}
    if factory:
        return field(default_factory=factory, metadata=metadata)
    return field(default=default, metadata=metadata)


def declared(model: "type[DataclassInstance]") -> dict[str, About]:
    return {each.name: each.metadata["about"] for each in fields(model)}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def from_text(model: "type[DataclassInstance]", typed: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that were given, as keyword arguments."""
    options = {}
    for name, about in declared(model).items():
        if (text := typed.get(name)) is not None:
            try:
                options[name] = about.read(text) if about.read else text
            except ValueError as error:
                raise SettingsError(f"Cannot read {flag(name)} {text}. {error}") from None
    return options


def as_flags(
    model: "type[DataclassInstance]", options: Mapping[str, Any], always: Collection[str] = ()
) -> Iterator[str]:
    """The words that give these options. What exists only in Python is shown in angle brackets."""
    defaults = model()
    for name, about in declared(model).items():
        value = options.get(name)
        matters = value is not None and (name in always or value != getattr(defaults, name))
        if about.panel and not about.local and matters:
            yield from [flag(name)] if value is True else [flag(name), _as_typed(value)]


def typed_like(
    call: Callable[Keywords, Any], model: "type[DataclassInstance]"
) -> Callable[[Callable[..., Result]], Callable[Keywords, Result]]:
    """Give a function the parameters of `call`, a subclass of the settings `model`, for type checkers too."""
    return lambda function: cast("Callable[Keywords, Result]", document(function, model))


def document(function: Callable[..., Any], model: "type[DataclassInstance]") -> Any:
    """Spell out a function's `**options` for `help()` and `inspect.signature`."""
    own = inspect.signature(function)
    keywords = [
        inspect.Parameter(
            each.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None if each.default is MISSING else each.default,
            annotation=each.type,
        )
        for each in fields(model)
    ]
    leading = [each for each in own.parameters.values() if each.kind is not each.VAR_KEYWORD]
    function.__signature__ = own.replace(parameters=[*leading, *keywords])  # type: ignore[attr-defined]
    lines = [f"{name}: {about.help}" for name, about in declared(model).items()]
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", *lines])
    return function


def comma_list(text: str) -> list[str]:
    return [item for item in map(str.strip, text.split(",")) if item not in ("", "none")]


def json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise ValueError("It is not a JSON object. Write '{\"name\": value}', in quotes.")


def name_or_json(text: str) -> Any:
    return json_object(text) if text.lstrip().startswith("{") else text


def id_or_text(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def read_margins(text: str = "") -> "Margins":
    from overrefusal.harness.margins import Margins

    try:
        pairs = (item.split("=") for item in comma_list(text))
        return Margins(**{name.strip(): float(value) for name, value in pairs})
    except ValueError:
        raise ValueError("Write fractions such as illicit=0.02.") from None


def _as_typed(value: Any) -> str:
    if hasattr(value, "model_dump"):
        return ",".join(f"{name}={margin:g}" for name, margin in value)
    if isinstance(value, Mapping):
        return json.dumps(value, default=str)
    if isinstance(value, list | tuple):
        return ",".join(map(str, value)) or "none"
    if hasattr(value, "vectors"):
        return "<this run's direction.safetensors>"
    return f"<{getattr(value, '__qualname__', type(value).__name__)}>" if callable(value) else str(value)
