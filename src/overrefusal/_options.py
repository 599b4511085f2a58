"""Giving a command the flags that a settings model declares."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any

from typer import Option

from overrefusal.harness.options import About, declared, flag, from_text
from overrefusal.harness.settings import ModelOptions

Command = Callable[..., None]


def with_options(model: type[ModelOptions], only: Collection[str] = ()) -> Callable[[Command], Command]:
    """The command's `options` receives those that were given, as the library's keyword arguments."""

    def decorate(command: Command) -> Command:
        own = {k: v for k, v in inspect.signature(command).parameters.items() if k != "options"}
        flags = [
            _parameter(name, about)
            for name, about in sorted(declared(model).items(), key=lambda each: each[1].panel == "Model")
            if about.panel and (name in only or not only)
        ]

        @functools.wraps(command)
        def run(**typed: Any) -> None:
            arguments = {name: typed.pop(name) for name in own}
            command(**arguments, options=from_text(model, typed))

        run.__signature__ = inspect.Signature([*own.values(), *flags])  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in [*own.values(), *flags]}
        return run

    return decorate


def _parameter(name: str, about: About) -> inspect.Parameter:
    option = Option(
        flag(name),
        help=about.help,
        metavar=about.metavar or None,
        rich_help_panel=about.panel,
        show_default=False,
    )
    annotation = Annotated[about.typed_as | None, option]  # type: ignore[name-defined]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
