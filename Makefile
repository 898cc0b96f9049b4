# Each target sets up its own environment in $(VENV) on first use.
# `make test TORCH=2.6.0` tests that torch, in an environment of its own.
PYTHON ?= python3
TORCH :=
VENV ?= $(if $(TORCH),.venvs/torch-$(TORCH),.venv)
BIN := $(VENV)/bin
READY := $(VENV)/.ready$(if $(TORCH),-torch-$(TORCH))
# The number of test processes: one for each core, so one thread each. 0 runs in pytest's own.
JOBS ?= auto
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n $(JOBS)

.PHONY: demo bench lint test test-all torch-version llvmlite-check gpu-check

demo: $(READY)
	$(BIN)/python examples/demo.py

bench: $(READY)
	$(BIN)/surestep bench

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Another torch skips the lint: the annotations are written for the default one's type hints.
test test-all: $(if $(TORCH),torch-version,lint)

test:
	$(PYTEST)

test-all:
	SURESTEP_TEST_ALL=1 $(PYTEST)

# Something installed later may have replaced the torch that was asked for.
torch-version: $(READY)
	@$(BIN)/python -c "import sys, torch; from packaging.specifiers import Specifier; \
	found = str(torch.__version__); print('torch', found); \
	Specifier('==$(TORCH)').contains(found, prereleases=True) \
	or sys.exit('That is not torch $(TORCH). Delete $(VENV) and run this again.')"

# The oldest that pyproject.toml allows, beside the environment's own. `make test` has the newest.
LLVMLITE := 0.43.0

llvmlite-check: $(READY)
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venvs/llvmlite-$(LLVMLITE) \
	llvmlite==$(LLVMLITE)
	PYTHONPATH=$(CURDIR)/.venvs/llvmlite-$(LLVMLITE) $(PYTEST) -k "llvm-cpu or healthy" \
	tests/backends/test_agreement.py tests/rules tests/cli/test_doctor.py

# This one installs nothing: it uses the torch, Triton, llvmlite, pytest and rich that are present.
# Compiling kernels is most of its time, so it runs on several processes. Both parts always run.
GPU_TESTS := tests/backends/triton/test_gpu.py tests/distributed/test_gpu.py \
	tests/backends/test_agreement.py tests/planning/test_layouts.py tests/optimizers \
	tests/rules tests/state
WORKERS = $(shell $(PYTHON) -c "import xdist; print('-n 8')" 2>/dev/null)

gpu-check:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU')"
	export PYTHONPATH=src OMP_NUM_THREADS=2; \
	SURESTEP_TEST_DEVICE=cuda timeout 330 $(PYTHON) -m pytest -q $(WORKERS) -k "gpu or cuda" $(GPU_TESTS); \
	tests=$$?; \
	timeout 130 $(PYTHON) -m surestep bench --no-peers --rounds 11 --workload 1b --workload lora \
	&& exit $$tests

# One pip command, so that the other packages are chosen to suit that torch and cannot replace it.
# Beside an older torch, torchao would keep transformers from loading.
$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]" $(if $(TORCH),"torch==$(TORCH)",torchao)
	touch $@
