PYTHON ?= python3
BIN := .venv/bin

.PHONY: install quickstart test test-oracles lint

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

test-oracles: install .venv/oracles
	PYTHONPATH=.venv/oracles $(BIN)/pytest --quiet tests/oracles

# Apart from the environment, so that no other test can come to depend on them.
.venv/oracles: tests/oracles/requirements.txt | .venv/installed
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ --requirement $<

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
