PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup test lint demo

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt overrefusal.pth
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

demo: setup
	$(BIN)/overrefusal sweep ibm-granite/granite-4.0-350m --preset quick --out runs/demo
