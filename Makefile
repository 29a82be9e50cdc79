PYTHON ?= python3
BIN := .venv/bin

.PHONY: install quickstart test lint

install: .venv/installed

# torch goes in first and alone, so that nothing else gets to choose its build.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

quickstart: install
	$(BIN)/draftsmith run --recipe quickstart

test: install
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
