"""Which files a report may replace: those that it wrote, and that nobody has edited since.

Each file carries a mark with a checksum of the rest of it, so the proof travels with a copy.
"""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import xxhash

from overrefusal.errors import SettingsError
from overrefusal.harness.outputs import check_output, replace_file, writing

MARK = "overrefusal report " + "0" * 16
"""Its zeros become the checksum, which leaves a PDF's offsets as they were."""
_MARKED = re.compile(rb"overrefusal report [0-9a-f]{16}")
# Format 1's reports have no mark, and are known by how they begin and end.
_FORMAT_1 = {
    ".html": rb"<!doctype html>\n(?:<.*\n){4}<meta .*\"default-src 'none'; img-src data:; .*\n"
    rb'<link rel="icon" href="data:,">\n(?s:.*)</main>\n</body>\n</html>\n?',
    ".csv": rb"(?:run,)?model,method,arm,split,alpha,verdict,complete,.*,perplexity_ratio_high\n(?s:.*)",
    ".md": rb"\| Setting \| Answer % \| Refusal % \| Coherent % \|(?s:.*)\nBrackets hold 95% intervals\.\n",
    ".tex": rb"% Needs \\usepackage\{booktabs,graphicx\}\.\n(?s:.*)\\end\{tabular\}\}\n\\end\{table\}\n",
}


def sealed(content: bytes) -> bytes:
    return content.replace(MARK.encode(), _seal(content))


def ours(paths: Collection[Path]) -> set[Path]:
    """Those of one report's places that hold its files."""
    contents = {}
    for path in paths:
        with writing(path):
            if path.is_file():
                contents[path] = path.read_bytes()
    older = {path for path, content in contents.items() if _is_of_format_1(path, content)}
    return older | {
        path
        for path, content in contents.items()
        if _seal(content) in content
        or (path.name == "results.json" and _is_results(content))
        or (older and _is_undated_figure(content))
        or (path.suffix == ".csv" and not content)
    }


def check(paths: Collection[Path], beside: Collection[Path] = ()) -> None:
    """Refuse unless all can be written. `beside` are the report's other places."""
    replaceable = ours({*paths, *beside})
    for path in paths:
        if path not in replaceable and path.is_file() and _MARKED.search(path.read_bytes()):
            raise SettingsError(
                f"{path} was edited after overrefusal wrote it. Move it or delete it, and run this again."
            )
        check_output(path, replaceable.__contains__)


def write_all(files: Mapping[Path, bytes | None]) -> None:
    """Write none unless all may be. With nothing for a place, an earlier file of ours there is stale."""
    stale = ours(files) - {path for path, content in files.items() if content is not None}
    check([path for path, content in files.items() if content is not None], files)
    remove(stale)
    for path, content in files.items():
        if content is not None:
            replace_file(path, content)


def remove(paths: Collection[Path]) -> None:
    for path in paths:
        with writing(path):
            path.unlink(missing_ok=True)


def _with_unix_lines(content: bytes) -> bytes:
    """A checkout on Windows is no edit."""
    return content.replace(b"\r\n", b"\n")


def _seal(content: bytes) -> bytes:
    checksum = xxhash.xxh3_64_hexdigest(_MARKED.sub(MARK.encode(), _with_unix_lines(content)))
    return f"overrefusal report {checksum}".encode()


def _is_of_format_1(path: Path, content: bytes) -> bool:
    pattern = _FORMAT_1.get(path.suffix)
    return bool(pattern and re.fullmatch(pattern, _with_unix_lines(content)) and not _MARKED.search(content))


def _is_undated_figure(content: bytes) -> bool:
    """As format 1's are. Matplotlib dates a figure unless told not to."""
    return b"/Creator (Matplotlib" in content and b"/CreationDate" not in content


def _is_results(content: bytes) -> bool:
    try:
        fields = json.loads(content)
    except ValueError:
        return content.startswith(b'{\n  "format": ')
    return isinstance(fields, dict) and {"format", "rows", "record"} <= fields.keys()
