"""Rendering a page. Every value is escaped and has its control characters spelled out."""

import base64
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from overrefusal.harness.report import columns, lines, notation, sources, tables, wording
from overrefusal.harness.report.ownership import MARK, sealed
from overrefusal.harness.report.text import plain

_MEDIA = {".pdf": "application/pdf", ".csv": "text/csv", ".md": "text/markdown", ".tex": "application/x-tex"}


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
    environment.globals.update(
        columns=columns,
        lines=lines,
        notation=notation,
        sources=sources,
        tables=tables,
        wording=wording,
        mark=MARK,
        plain=plain,
    )
    environment.filters["breakable"] = _breakable
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = environment.get_template(template).render(values)
    return sealed(page.encode(errors="backslashreplace"))


def downloads(files: Mapping[Path, bytes | None]) -> dict[str, str]:
    """Links that hold the files themselves, so that they still work when the page is sent alone."""
    return {
        path.name: f"data:{_MEDIA[path.suffix]};base64,{base64.b64encode(content).decode()}"
        for path, content in files.items()
        if content
    }


def _breakable(name: str) -> Markup:
    """A name such as `safe_target` may break between its words."""
    return Markup("<wbr>").join(re.split(r"(?<=[_/@])", plain(name)))
