import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PARTS = ("builder", "dataset_card", "harness", "manifest", "tasks")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that a file missing from either is found."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_and_only_our_name(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    files = [path for part in PARTS for path in (ROOT / part).rglob("*") if path.is_file()]
    wanted = {f"overrefusal/{path.relative_to(ROOT)}" for path in files if "__pycache__" not in path.parts}
    assert wanted | {"overrefusal/cli.py", "overrefusal.pth"} <= names
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {
        "overrefusal",
        "overrefusal.pth",
    }


def test_the_wheel_installs_runs_both_commands_and_uninstalls_cleanly(wheel, tmp_path, tiny_folder):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    python = tmp_path / "env/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    before = set((tmp_path / "env").rglob("*"))
    subprocess.run([*pip, "install", "--no-deps", "--no-index", wheel], check=True)

    # Borrow the dependencies. A folder on PYTHONPATH has no `.pth` files run, so our checkout stays unseen.
    borrowed = os.environ | {"PYTHONPATH": str(Path(pytest.__file__).parents[1])}
    code = (
        "import lm_eval.models, overrefusal.manifest as manifest\n"
        "from lm_eval.api.registry import model_registry\n"
        "print(manifest.__file__, len(manifest.load_split('test').rows), 'steered-hf' in model_registry)"
    )
    place, *found = subprocess.check_output(
        [python, "-c", code], env=borrowed, cwd=tmp_path, text=True
    ).split()
    assert place.startswith(str(tmp_path)) and found == ["400", "True"]

    def output(*words):
        return subprocess.check_output(words, env=borrowed, cwd=tmp_path, text=True)

    sweep = ["sweep", tiny_folder, "--out", "run", "--layer", "2", "--alphas", "1", "--measures", "refusal"]
    assert "Verdict: " in output(python.with_name("overrefusal"), *sweep, "--limit", "2")
    arguments = f"pretrained={tiny_folder},vector=run/direction.safetensors,alpha=1"
    model = ["--model", "steered-hf", "--model_args", arguments]
    lm_eval = [python, Path(sys.executable).with_name("lm_eval"), *model, "--tasks", "overrefusal_test"]
    assert "answer_rate" in output(*lm_eval, "--limit", "2")

    subprocess.run([*pip, "uninstall", "--yes", "overrefusal"], check=True)
    assert not set((tmp_path / "env").rglob("*")) - before
