PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup test test-cuda lint demo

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

# The suite compares exact values, so it must not get a card's bfloat16.
test: lint
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-cuda: setup
	$(BIN)/pytest tests/test_cuda.py

demo: setup
	$(BIN)/overrefusal sweep ibm-granite/granite-4.0-350m --preset quick --out runs/demo
