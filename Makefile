PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# pip would compile every module that it installs. Python compiles and keeps the few that we import.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE
# Each worker has its own ranks. With 0, the tests run in pytest's own process.
WORKERS ?= 2
PYTEST := $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist worksteal
SIMCARD := PATH="$(abspath $(BIN)):$$PATH" tests/simcard/run
CPU := not gpu and not triton
OLDEST ?= .venv-oldest
OLDEST_PYTEST := RTX_TESTS_OLDEST=1 $(OLDEST)/bin/python -m pytest --numprocesses $(WORKERS) \
	--dist worksteal
OLDEST_TESTS := tests/local_steps tests/step tests/front_ends tests/run tests/trainer \
	tests/elastic tests/frozen tests/drop_in tests/durability/test_resume.py tests/durability/test_signals.py \
	tests/ring/test_hook.py tests/ring/test_error_feedback.py tests/package/test_private_names.py \
	tests/codecs/test_cuda_build.py
PROJECT_TESTS := tests/projects/compare.py tests/projects/options.py tests/projects/frozen.py
OLDEST_QUICK := tests/package/test_private_names.py tests/front_ends/test_scenarios.py

.PHONY: demo test test-quick test-release test-cpu test-triton test-triton-quick test-gpu \
	test-simcard test-simcard-quick test-oldest test-oldest-quick test-projects soak oracle lint \
	bench docs

demo: $(VENV)/.examples
	$(BIN)/python examples/quickstart.py

test: $(VENV)/.dev
	$(MAKE) --jobs 2 --no-print-directory lint test-quick

test-quick: $(VENV)/.compiled
	$(PYTEST) -m "$(CPU) and not slow" --one-case $(ARGS)

test-release: $(VENV)/.dev
	$(MAKE) --keep-going --no-print-directory lint test-cpu test-simcard-quick test-simcard \
		test-triton-quick test-oldest

test-cpu: $(VENV)/.compiled
	$(PYTEST) -m "$(CPU)" $(ARGS)

test-triton: $(VENV)/.dev $(VENV)/.triton
	TRITON_INTERPRET=1 $(PYTEST) -m "triton and not gpu" $(ARGS)

test-triton-quick: $(VENV)/.dev $(VENV)/.triton
	TRITON_INTERPRET=1 $(PYTEST) -m "triton and not gpu and not slow" $(ARGS)

test-gpu: $(VENV)/.dev
	$(BIN)/python -m tests.cuda.real_cards $(ARGS)

test-simcard: $(VENV)/.compiled
	$(SIMCARD) --cards 2 $(PYTEST) -m "gpu and not triton" $(ARGS)

test-simcard-quick: $(VENV)/.compiled
	$(SIMCARD) --cards 8 $(PYTEST) -m "gpu and not slow" -k "not over-gloo" @tests/cuda/quick.txt $(ARGS)

test-oldest: $(OLDEST)/.dev
	$(OLDEST_PYTEST) -m "$(CPU)" $(or $(ARGS),$(OLDEST_TESTS))

test-oldest-quick: $(OLDEST)/.dev
	$(OLDEST_PYTEST) -m "$(CPU) and not slow" $(OLDEST_QUICK)

test-projects: $(VENV)/.dev
	$(BIN)/python -m pytest $(or $(ARGS),$(PROJECT_TESTS)) -s -rfEs

soak: $(VENV)/.compiled
	$(BIN)/python -m tests.durability.soak $(ARGS)

oracle: $(VENV)/.compiled
	$(BIN)/python -m tests.oracle.compare $(ARGS)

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

# Bytecode and the CPU kernels are compiled once here, and not by every process at the same moment.
$(VENV)/.compiled: $(VENV)/.dev
	$(BIN)/python -c "import tests.preload"
	touch $@

# conda-forge has Python 3.10, and a build of torch 2.6 without gigabytes of CUDA.
$(OLDEST)/bin/python:
	micromamba create --quiet --yes --prefix $(abspath $(OLDEST)) --channel conda-forge \
		python=3.10 pytorch-cpu=2.6 pip

$(OLDEST)/.dev: pyproject.toml constraints-oldest.txt | $(OLDEST)/bin/python
	$(OLDEST)/bin/python -m pip install --quiet --no-compile --constraint constraints-oldest.txt \
		--editable ".[transformers]" hypothesis peft psutil pytest pytest-timeout pytest-xdist triton
	$(OLDEST)/bin/python -c "import tests.preload"
	touch $@

# A CUDA build of torch brings the Triton that it needs. Only a CPU build gets this one.
$(VENV)/.triton: $(VENV)/.dev
	$(BIN)/python -m pip show --quiet triton || $(INSTALL) triton==3.6.0
	touch $@
