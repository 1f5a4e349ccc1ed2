# Needs Python 3.15 or later, make and git. Everything else goes into .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: example test test-all quick lint benchmark campaign

example: .venv/ready
	$(BIN)/manybuild build examples/saxpy

# One worker more than CI has cores, since tests also wait for downloads, locks and servers.
test: .venv/ready
	$(BIN)/pytest -n 3 --dist worksteal -m "not slow"

test-all: .venv/ready
	$(BIN)/pytest -n 3 --dist worksteal

quick: .venv/ready
	$(BIN)/pytest -m quick

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

benchmark: .venv/ready
	$(BIN)/python -m benchmarks $(ARGS)

campaign: .venv/ready
	PYTHONPATH=tests $(BIN)/python -m reuse $(ARGS)

.venv/ready: pyproject.toml uv.lock
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv sync --quiet --frozen --inexact --compile-bytecode --python $(BIN)/python
	touch $@
