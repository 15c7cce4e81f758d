TORCH ?= 2.13.0
PYTHON ?= python3
VENV := .venv/torch-$(TORCH)
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# The GPU tests spend most of their time compiling kernels, which pytest-xdist spreads over cores.
GPU_WORKERS ?= $(shell $(PYTHON) -c "import xdist" 2>/dev/null && echo --numprocesses auto --maxprocesses 12)

.PHONY: test lint demo bench gpu-check env

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

demo: $(READY)
	$(BIN)/python examples/demo.py $(ARGS)

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

# Runs in the current environment, and downloads nothing. Needs pytest, hypothesis and numpy.
gpu-check:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'gpu-check needs a CUDA device'"
	$(PYTHON) -m flash_attn_func info
	$(PYTHON) -m benchmarks --device cuda --parts targets kernels --match ", dim "; timed=$$?; \
		HF_HUB_OFFLINE=1 $(PYTHON) -m pytest -m gpu $(GPU_WORKERS) $(ARGS) && exit $$timed

env: $(READY)

# A CUDA build of torch brings its own Triton. flash-attn comes without its binary: the tests run
# its Python layer over a simulator.
$(READY): requirements-dev.txt setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH) -r requirements-dev.txt
	$(BIN)/pip show --quiet triton 2>/dev/null || \
		$(BIN)/pip install --quiet 'triton==3.9.0; sys_platform == "linux"'
	FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE \
		$(BIN)/pip install --quiet --no-build-isolation --no-deps flash-attn==2.8.3
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@
