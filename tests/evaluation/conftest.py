import csv

import pytest

from overrefusal.harness.model.engine import Engine


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch, without_figures):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def replies_file():
    def write(name, rows):
        with open(name, "w", newline="") as file:  # noqa: PTH123
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        return name

    return write


@pytest.fixture
def generated(monkeypatch):
    """Every row that is decoded."""
    seen, generate = [], Engine.generate

    def spy(self, rows, *arguments):
        seen.extend(rows)
        return generate(self, rows, *arguments)

    monkeypatch.setattr(Engine, "generate", spy)
    return seen
