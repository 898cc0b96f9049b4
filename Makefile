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
# pip compiles no bytecode here, since few modules are used. Python must then keep its own.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo bench lint test test-all torch-version cpu-only-check llvmlite-check triton-check
.PHONY: gpu-check gpu-tests gpu-report has-device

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

# A build without CUDA, as on every Mac, lacks some of torch's private functions.
CPU_ONLY := 2.13.0+cpu
CPU_BIN := .venvs/cpu-only/bin
CORE_TESTS := tests/test_torch_private.py tests/state/test_coded.py tests/state/test_shared.py \
	tests/optimizers/test_adam.py tests/backward/test_spent.py \
	$(patsubst %,tests/checkpoint/test_%.py,checkpoint compact safe_loading released_pickles)

cpu-only-check: .venvs/cpu-only/.ready
	$(CPU_BIN)/python -c "import torch; assert not torch.backends.cuda.is_built()"
	OMP_NUM_THREADS=1 $(CPU_BIN)/python -m pytest -q -n $(JOBS) $(CORE_TESTS)
	$(CPU_BIN)/surestep doctor
	$(CPU_BIN)/python examples/demo.py --steps 5

.venvs/cpu-only/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(CPU_BIN)/python -m pip install --quiet --no-compile --editable . "torch==$(CPU_ONLY)" \
	pytest pytest-xdist hypothesis
	touch $@

# The oldest that pyproject.toml allows, beside the environment's own. `make test` has the newest.
LLVMLITE := 0.43.0

llvmlite-check: $(READY)
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venvs/llvmlite-$(LLVMLITE) \
	llvmlite==$(LLVMLITE)
	PYTHONPATH=$(CURDIR)/.venvs/llvmlite-$(LLVMLITE) SURESTEP_TEST_ALL=1 $(PYTEST) \
	-k "llvm-cpu or healthy" tests/backends/test_agreement.py tests/rules tests/cli/test_doctor.py

# The last patch of each minor version, beside the environment's own. It needs no GPU.
TRITONS := 3.1.0 3.2.0 3.3.1 3.4.0 3.5.1 3.6.0 3.7.1 3.8.0 3.9.0
# `EVERY_KIND=` compiles only a few kinds of kernel.
EVERY_KIND := 1

triton-check: $(TRITONS:%=triton-check-%)

triton-check-%: $(READY) .venvs/triton-%/triton
	PYTHONPATH=$(CURDIR)/.venvs/triton-$* SURESTEP_TEST_ALL=$(EVERY_KIND) $(PYTEST) \
	tests/backends/triton/test_build.py

.PRECIOUS: .venvs/triton-%/triton
.venvs/triton-%/triton: | $(READY)
	$(BIN)/python -m pip install --quiet --no-deps --target .venvs/triton-$* triton==$*

# These install nothing, and each takes at most 8 minutes. `DEVICE=cpu` is a small rehearsal.
DEVICE := cuda
REPORT := gpu-report.json
# Most important first.
GPU_TESTS := tests/backends/test_agreement.py tests/backends/triton/test_gpu.py \
	tests/backward tests/state/test_offload.py tests/distributed/test_gpu.py tests/rules tests/step \
	tests/backends/test_portable_cost.py tests/optimizers tests/checkpoint tests/state tests/groups \
	tests/tools
CHOSEN_cuda := gpu or cuda
CHOSEN_cpu := triton-cpu and adam32 and schedule
# Compiling kernels is most of the tests' time, so they run on several processes where they can.
WORKERS = $(shell $(PYTHON) -c "import os, xdist; \
	print('-n', min(os.cpu_count(), 8), '--maxschedchunk=1')" 2>/dev/null)

gpu-check:
	$(MAKE) --no-print-directory --keep-going --jobs=1 gpu-tests gpu-report

gpu-tests gpu-report: export PYTHONPATH := $(CURDIR)/src:$(PYTHONPATH)
gpu-tests gpu-report: has-device

has-device:
	$(PYTHON) -c "import torch; torch.ones(1, device='$(DEVICE)')"

gpu-tests:
	OMP_NUM_THREADS=2 SURESTEP_TEST_DEVICE=$(DEVICE) timeout --signal=INT --kill-after=15 450 \
	$(PYTHON) -m pytest -q -p tests.instant --tb=short -rf $(WORKERS) -k "$(CHOSEN_$(DEVICE))" \
	$(GPU_TESTS)

gpu-report:
	$(PYTHON) -m benchmarks.gpu.report --device $(DEVICE) --report $(REPORT)

# One pip command, so that the other packages are chosen to suit that torch and cannot replace it.
# Beside an older torch, torchao would keep transformers from loading.
NEWEST_ONLY := torchao bitsandbytes deepspeed trl timm sentence-transformers

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]" \
	$(if $(TORCH),"torch==$(TORCH)",$(NEWEST_ONLY))
	touch $@
