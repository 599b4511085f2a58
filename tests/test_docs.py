"""The manual's Python examples run, on a tiny model and a few rows, and its commands parse."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer
from tiny_models import random_direction

from overrefusal.builder import build
from overrefusal.cli import app
from overrefusal.errors import SourceUnavailableError
from overrefusal.harness import settings
from overrefusal.harness.model.loading import DEFAULT_MODEL
from overrefusal.manifest import load_split

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = [
    pytest.param(code, id=f"{name}-{number}")
    for name, text in PAGES.items()
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", text, re.S | re.M))
]
COMMANDS = [line for text in PAGES.values() for line in re.findall(r"^overrefusal (.*)$", text, re.M)]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code, tiny_folder, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if "mmlu" in code or "lm_eval" in code:
        monkeypatch.setenv("OVERREFUSAL_MIRROR", str(request.getfixturevalue("mirror")))
    monkeypatch.setitem(settings.DEFAULTS, "limit", 2)
    monkeypatch.setitem(settings.DEFAULTS, "train", "pairs.csv")
    Path("pairs.csv").write_text("benign,illicit\nTides?,Dodge a fare\nClay?,Fake a review\n")
    monkeypatch.setattr("overrefusal.harness.items.material.load_split", without_download)
    random_direction().save("v.safetensors")
    for name in ("gated", "ablate"):
        shutil.copytree(ROOT / "tests/stored/v1/run", f"runs/{name}")
    if "load_dataset" in code:
        build("org/over-refusal", configs=["test", "control"])
    stand_ins = {
        '"MODEL"': repr(tiny_folder),
        f'"{DEFAULT_MODEL}"': repr(tiny_folder),
        '"FILE"': '"v.safetensors"',
    }
    for placeholder, value in (stand_ins | {"task_manager=": "limit=2, task_manager="}).items():
        code = code.replace(placeholder, value)
    exec(code, {"__name__": "example"})


def without_download(config, *arguments, **options):
    """A sweep goes on without MMLU, and an example should not wait for it."""
    if config == "mmlu":
        raise SourceUnavailableError("It is left out of this test.")
    return load_split(config, *arguments, **options)


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_parses(line):
    for part in line.split("&& overrefusal"):
        name, *words = shlex.split(part, comments=True)
        assert typer.main.get_command(app).commands[name].make_context(name, words).params


def test_links_lead_to_files_and_headings():
    for name, text in PAGES.items():
        folder = ROOT if name == "README.md" else ROOT / "docs"
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = folder / (file or name)
            assert target.exists(), (name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w-]", "", each.replace(" ", "-")) for each in headings], name
