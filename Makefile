# Each target sets up .venv first. Choose its interpreter with `make PYTHON=python3.12 ...`.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

# With a GPU, pip picks the newest CUDA build of torch, or keeps the one that .venv has.
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 -o '^GPU')
CONSTRAINTS := $(if $(GPU),,-c constraints-cpu.txt)

# One test process on each core, so one thread in each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n logical --dist worksteal

OLDEST := 5.17
OLDEST_DIR := .venv/transformers-$(OLDEST)
# The real-model and packaging tests take minutes, and run on the latest release alone.
MODEL_TESTS = $(filter-out %granite.py %packaging.py tests/serving/%, \
	$(shell grep -rlE 'transformers|tiny_models|moefp8\.(hf|cli)' tests --include='test_*.py' | sort))

# What vLLM and SGLang pin.
OLDEST_DSL := 4.8.0
OLDEST_FFI := 0.1.11
OLDEST_DSL_DIR := .venv/dsl-$(OLDEST_DSL)

# Every release that the back end is made for. The benchmark takes the first.
VLLM_DIRS := .venv/vllm-0.35.0 .venv/vllm-0.36.0
VLLM_DIR := $(firstword $(VLLM_DIRS))

INTERPRETED := $(patsubst %,tests/kernels/test_%.py,sanitizer interpreter)

ARCH ?= sm_90a
# ARCH=sm_80@sm_90 is an A100's code, assembled for Hopper.
GUEST := $(if $(findstring @,$(ARCH)),MOEFP8_PTX=$(firstword $(subst @, ,$(ARCH))) )
BUNDLE := dist/moefp8-$(ARCH).tar.gz

.PHONY: demo lint test test-all test-slow test-interpreted test-oldest-transformers test-oldest-dsl
.PHONY: benchmark has-gpu test-gpu-long test-gpu-sanitizer gpu-bundle gpu-bundle-oldest-dsl test-vllm

demo: $(READY)
	$(BIN)/python examples/generate.py

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

test: lint
	$(PYTEST) -m 'not slow'

test-all: test test-slow test-interpreted test-oldest-transformers test-oldest-dsl

test-slow: $(READY)
	$(PYTEST) -m slow

# One launch of each kernel that Ada gets. Most other GPU tests run this way too, in minutes each.
test-interpreted: $(READY)
	$(PYTEST) -p interpreter --arch sm_89 -m gpu $(INTERPRETED)

# The source, and in kernel-cache/ every kernel that the tests launch, for a GPU with no compiler.
gpu-bundle: $(READY)
	rm -rf build/kernel-cache
	mkdir -p dist
	MOEFP8_CACHE_DIR=build/kernel-cache $(BIN)/python tests/support/variants.py $(ARCH)
ifeq ($(ARCH),sm_90a)
	MOEFP8_CACHE_DIR=build/kernel-cache $(BIN)/python tests/support/stand_in.py
endif
	git ls-files -z --cached --others --exclude-standard | tar -czf $(BUNDLE) --owner=0 --group=0 \
		--ignore-failed-read --transform='s,^,moefp8/,' --null -T - -C build kernel-cache
	@echo "Unpack $(BUNDLE), and in moefp8/ run: $(GUEST)MOEFP8_CACHE_DIR=kernel-cache python -m pytest -m gpu"

gpu-bundle-oldest-dsl: export PYTHONPATH := $(abspath $(OLDEST_DSL_DIR))
gpu-bundle-oldest-dsl: $(OLDEST_DSL_DIR)/.ready
	$(MAKE) gpu-bundle

has-gpu: $(READY)
	@$(BIN)/python -c "import sys, torch, moefp8.kernels as k; \
	sys.exit(k.why_not(torch.device('cuda', 0), 'bf16') if torch.cuda.is_available() else 'no CUDA device')"

test-gpu-long: has-gpu
	MOEFP8_LONG_TESTS=1 $(BIN)/pytest tests/kernels/test_stress.py
	$(BIN)/pytest tests/ops/test_properties.py -m gpu --hypothesis-profile=long --hypothesis-show-statistics

# vLLM's own speed is measured in its environment, which cannot draw the picture.
# First answers are timed with nothing compiled.
benchmark: has-gpu $(VLLM_DIR)/.ready
	-$(VLLM_DIR)/bin/python benchmarks/run.py vllm --results benchmarks/results
	rm -rf build/inductor
	TORCHINDUCTOR_CACHE_DIR=$(abspath build/inductor) $(BIN)/python benchmarks/run.py

# Torch's caching allocator would hide accesses beyond a tensor's end.
SANITIZE := PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --kernel-name kns=kernel_cutlass
SANITIZED := $(BIN)/pytest tests/kernels/test_sanitizer.py
test-gpu-sanitizer: has-gpu
	$(SANITIZE) --tool memcheck --error-exitcode 1 $(SANITIZED)
	$(SANITIZE) --tool synccheck --error-exitcode 1 $(SANITIZED)
	mkdir -p build
	$(SANITIZE) --tool racecheck --print-limit 0 --log-file build/racecheck.log $(SANITIZED)
	$(BIN)/python tests/support/racecheck.py build/racecheck.log

test-oldest-transformers: export PYTHONPATH := $(abspath $(OLDEST_DIR))
# The newer huggingface_hub in .venv announces a pytest plugin that the older one lacks.
test-oldest-transformers: export PYTEST_DISABLE_PLUGIN_AUTOLOAD := 1
test-oldest-transformers: $(OLDEST_DIR)/.ready
	$(BIN)/python -c "import transformers as t; assert t.__version__.startswith('$(OLDEST).')"
	$(PYTEST) -p xdist $(MODEL_TESTS)

# The cache, all of Hopper's kernels, and one of each other loop.
test-oldest-dsl: export PYTHONPATH := $(abspath $(OLDEST_DSL_DIR))
test-oldest-dsl: $(OLDEST_DSL_DIR)/.ready
	$(BIN)/python -c "import cutlass; assert cutlass.__version__ == '$(OLDEST_DSL)'"
	$(PYTEST) tests/kernels/runtime tests/kernels/device/test_compile.py \
		tests/kernels/device/test_blackwell_compile.py::test_an_unbounded_wait_is_noticed \
		-k 'not test_the_portable_kernel_compiles_cleanly and not own_ptx and not eight_processes'

# vLLM pins its own torch and takes gigabytes, so each has its own environment, and no place in CI.
test-vllm: $(VLLM_DIRS:%=%/.ready)
	set -e; for dir in $(VLLM_DIRS); do \
		$$dir/bin/python -c "import vllm"; $$dir/bin/python -m pytest tests/serving; done

$(BIN)/python:
	@$(PYTHON) -c "import sys; sys.version_info >= (3, 11) or sys.exit('moefp8 needs Python 3.11+')"
	$(PYTHON) -m venv .venv

$(READY): pyproject.toml constraints-cpu.txt | $(BIN)/python
	PYTHONPATH= $(BIN)/python -m pip install --disable-pip-version-check $(CONSTRAINTS) -e '.[dev]'
ifneq ($(GPU),)
	@$(BIN)/python -c "import torch; torch.cuda.is_available() or print('warning: torch', \
	torch.__version__, 'cannot use this GPU. Install a build for its driver into .venv.')"
endif
	touch $@

$(OLDEST_DIR)/.ready: | $(READY)
	PYTHONPATH= $(BIN)/python -m pip install --quiet --disable-pip-version-check --upgrade \
		--no-warn-conflicts --target $(OLDEST_DIR) 'transformers==$(OLDEST).*'
	touch $@

$(OLDEST_DSL_DIR)/.ready: | $(READY)
	PYTHONPATH= $(BIN)/python -m pip install --quiet --disable-pip-version-check --upgrade \
		--no-warn-conflicts --target $(OLDEST_DSL_DIR) \
		'nvidia-cutlass-dsl[cu13]==$(OLDEST_DSL)' 'apache-tvm-ffi==$(OLDEST_FFI)'
	touch $@

.venv/vllm-%/.ready: pyproject.toml | $(BIN)/python
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/python -m pip install --disable-pip-version-check 'vllm==$*' pytest -e .
	touch $@
