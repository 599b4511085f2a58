"""Rendering a page. Every value is escaped and has its control characters spelled out."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from overrefusal.harness.report import notation, tables
from overrefusal.harness.report.text import plain


def render(template: str, **values: Any) -> bytes:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        # Markup, a subclass of str, is what the templates' own macros return.
        finalize=lambda value: plain(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(notation=notation, tables=tables)
    page = environment.get_template(template).render(values)
    return page.encode(errors="backslashreplace")
