# Each target sets up its own environment in $(VENV) on first use.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# One thread for each test process, since there is a process for each core.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto

.PHONY: demo bench lint test test-all gpu-check

demo: $(READY)
	$(BIN)/python examples/demo.py

bench: $(READY)
	$(BIN)/surestep bench

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(PYTEST)

test-all: lint
	SURESTEP_TEST_ALL=1 $(PYTEST)

# This one installs nothing: it uses the torch, Triton, Numba, pytest and rich that are present.
# Compiling kernels is most of its time, so it runs on several processes. Both parts always run.
GPU_TESTS := tests/backends/triton/test_gpu.py tests/distributed/test_gpu.py \
	tests/backends/test_agreement.py tests/planning/test_layouts.py tests/optimizers
WORKERS = $(shell $(PYTHON) -c "import xdist; print('-n 8')" 2>/dev/null)

gpu-check:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU')"
	export PYTHONPATH=src OMP_NUM_THREADS=2; \
	SURESTEP_TEST_DEVICE=cuda timeout 330 $(PYTHON) -m pytest -q $(WORKERS) -k "gpu or cuda" $(GPU_TESTS); \
	tests=$$?; \
	timeout 130 $(PYTHON) -m surestep bench --no-peers --rounds 11 --workload 1b --workload lora \
	&& exit $$tests

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
