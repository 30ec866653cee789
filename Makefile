PYTHON ?= python3
BIN := .venv/bin

.PHONY: run install install-dev test test-postgres check bench bench-answers lock

run: install
	$(BIN)/sotto serve $(ARGS)

install: .venv/installed

install-dev: .venv/installed-dev

test: .venv/installed-dev
	$(BIN)/python -m pytest -n auto --dist worksteal $(ARGS)

test-postgres: .venv/installed-dev
	$(BIN)/python -m tests.on_postgres -n auto --dist worksteal $(ARGS)

check: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks.speed.compare $(ARGS)

bench-answers: .venv/installed-bench
	$(BIN)/python -m benchmarks.answers.compare $(ARGS)

# Writes requirements.txt again, after a change to the dependencies in pyproject.toml.
lock: .venv/installed-dev
	$(BIN)/uv pip compile pyproject.toml --quiet --universal --python-version 3.11 \
		--no-annotate --custom-compile-command "make lock" --output-file requirements.txt

.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt --editable .
	@touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --constraint requirements.txt --editable ".[dev]"
	@touch $@

.venv/installed-bench: .venv/installed-dev
	$(BIN)/pip install --quiet --constraint requirements.txt --editable ".[bench]"
	@touch $@
