PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint

# INPUT reaches the shell as a variable, so that a file's name is never read as a command.
override INPUT := $(value INPUT)
export INPUT

run: .venv/installed
ifeq ($(INPUT),)
	$(BIN)/oddlens demo
else
	$(BIN)/oddlens scan -- "$$INPUT"
endif

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
