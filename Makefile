PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The tests start many processes, and each would compile the package anew if it could not cache the bytecode.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -p tests.quick_hydra
IN_PARALLEL := --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: run test test-all lint benchmark

# make run ARGS='sparse=depth'
run: $(VENV)/.installed
	$(BIN)/python -m runner $(ARGS)

# torch cannot unregister a device, so the simulated NPU gets a pytest of its own. ARGS chooses a part instead.
test: $(VENV)/.installed-dev
	$(PYTEST) $(IN_PARALLEL) -m 'not slow' $(ARGS)
	$(if $(ARGS),,$(PYTEST) --device simulated -m 'not slow' tests/hardware/npu)

test-all: $(VENV)/.installed-dev-all
	$(PYTEST) $(IN_PARALLEL) $(ARGS)
	$(if $(ARGS),,$(PYTEST) $(IN_PARALLEL) --device simulated)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.installed
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@ $(VENV)/.installed

$(VENV)/.installed-dev-all: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[dev-all]'
	touch $@ $(VENV)/.installed-dev $(VENV)/.installed
