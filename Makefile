PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow test-triton test-gpu lint bench docs

demo: $(VENV)/.examples
	$(BIN)/python examples/quickstart.py

test: lint
	$(BIN)/python -m pytest -m "not gpu and not triton and not slow" $(ARGS)

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -m "slow and not gpu" $(ARGS)

test-triton: $(VENV)/.dev $(VENV)/.triton
	TRITON_INTERPRET=1 $(BIN)/python -m pytest -m "triton and not gpu" $(ARGS)

test-gpu: $(VENV)/.dev
	$(BIN)/python -m pytest -m "gpu and not triton" -rfEs $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/.dev
	$(BIN)/python -m tests.config.reference

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.examples $(VENV)/.bench $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@

# A CUDA build of torch brings the Triton that it needs. Only a CPU build gets this one.
$(VENV)/.triton: $(VENV)/.dev
	$(BIN)/python -m pip show --quiet triton || $(INSTALL) triton==3.6.0
	touch $@
