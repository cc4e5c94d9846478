PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-all lint bench scorecard

demo: .venv/installed
	$(BIN)/gpuwatch demo

test: lint
	$(BIN)/pytest --numprocesses 3

test-all: lint
	$(BIN)/pytest --numprocesses 3 --system

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/installed
	$(INSTALL) --group bench
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/background.py
	$(if $(TRACE),$(BIN)/python benchmarks/traces.py $(TRACE))

scorecard: .venv/installed
	$(BIN)/python benchmarks/scorecard.py

# pip 25.1 is the first to install dependency groups.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(INSTALL) --editable ".[demo,parquet,wandb]" --group dev
	touch $@
