TORCH ?= 2.13.0
PYTHON ?= python3
VENV := .venv/torch-$(TORCH)
BIN := $(VENV)/bin
READY := $(VENV)/.ready
OUT ?= results/gpu-check
CSRC := flash_attn_func/_backends/native_cpu/csrc
CXX_WARNINGS := -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion -Wno-psabi -Werror
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1

.PHONY: test lint docs sanitize demo bench gpu-check env

# The suite imports the package in a hundred processes, so it needs bytecode. With a worker on each
# core, the idle threads of NumPy's and torch's pools would only spin.
test: $(READY)
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CSRC)/*
	for variant in "float 1 0" "float 2 1 -DVARIANT_COUPLES -DPORTABLE_COUPLES" "double 2 0" \
			"double 4 1"; do set -- $$variant; \
		$(CXX) -std=c++17 -O2 $(CXX_WARNINGS) -DVARIANT_REAL=$$1 -DVARIANT_TERMS=$$2 \
			-DVARIANT_PULLBACK=$$3 $$4 $$5 -c $(CSRC)/kernel.cpp -o /dev/null || exit; \
	done
	$(BIN)/python -m tests.backends.native_cpu.every_operation | $(CXX) -std=c++17 -O2 $(CXX_WARNINGS) \
		-DVARIANT_REAL=float -DVARIANT_TERMS=1 -DVARIANT_PULLBACK=1 -I$(CSRC) -x c++ -c - -o /dev/null

# With ruff on the path, mkdocstrings wraps long signatures.
docs: $(READY)
	PATH="$(abspath $(BIN)):$$PATH" NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# Needs GCC. Python is not built with the sanitizers, so their runtime must be loaded before it.
# That runtime would only slow the compiler.
sanitize: $(READY)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 CXX="env -u LD_PRELOAD $(CXX)" \
		FLASH_ATTN_FUNC_CXXFLAGS="$(SANITIZERS)" \
		$(BIN)/python -m pytest --capture=sys tests/backends/native_cpu \
		--ignore tests/backends/native_cpu/test_cache.py $(ARGS)

demo: $(READY)
	$(BIN)/python examples/demo.py $(ARGS)

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

# Runs in the current environment, and downloads nothing. Its tests need pytest, hypothesis and numpy.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --output "$(OUT)" --pytest='$(subst ','\'',$(ARGS))' $(CHECK_ARGS)

env: $(READY)

# A CUDA build of torch brings its own Triton. flash-attn comes without its binary: the tests run
# its Python layer over a simulator. curvlinops would bring torchvision, which breaks transformers
# beside a CPU build of torch. ttsem declares Python 3.12, but runs on earlier ones.
$(READY): requirements-dev.txt setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH) -r requirements-dev.txt
	$(BIN)/pip show --quiet triton 2>/dev/null || \
		$(BIN)/pip install --quiet 'triton==3.9.0; sys_platform == "linux"'
	FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE \
		$(BIN)/pip install --quiet --no-build-isolation --no-deps flash-attn==2.8.3
	$(BIN)/pip install --quiet --no-deps curvlinops-for-pytorch==3.0.1
	$(BIN)/pip install --quiet --no-deps --ignore-requires-python ttsem==0.1.0
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@
