PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 12 --dist worksteal

.PHONY: install demo test test-all lint bench

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python examples/train_packed.py --compare

test: install
	$(PYTEST) -m "not exhaustive"

test-all: install
	$(PYTEST) --thorough

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	find cudnn_attn -name '*.cu*' | xargs $(BIN)/clang-format --dry-run --Werror
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: install
	$(BIN)/python -m benchmarks
