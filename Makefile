# Each target sets up .venv first. Choose its interpreter with `make PYTHON=python3.12 ...`.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

# With a GPU, pip picks the newest CUDA build of torch, or keeps the one that .venv has.
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 -o '^GPU')
CONSTRAINTS := $(if $(GPU),,-c constraints-cpu.txt)

OLDEST := 5.17
OLDEST_DIR := .venv/transformers-$(OLDEST)
# The real-model and packaging tests take minutes, and run on the latest release alone.
MODEL_TESTS = $(filter-out %granite.py %packaging.py, \
	$(shell grep -rlE 'transformers|tiny_models|moefp8\.(hf|cli)' tests --include='test_*.py' | sort))

.PHONY: demo test lint has-gpu test-gpu-long test-gpu-sanitizer test-oldest-transformers

demo: $(READY)
	$(BIN)/python examples/generate.py

test: lint
	$(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

has-gpu: $(READY)
	@$(BIN)/python -c "import sys, torch, moefp8.kernels as k; \
	sys.exit(k.why_not(torch.device('cuda', 0)) if torch.cuda.is_available() else 'no CUDA device')"

test-gpu-long: has-gpu
	MOEFP8_LONG_TESTS=1 $(BIN)/pytest tests/kernels/test_stress.py
	$(BIN)/pytest tests/test_properties.py -m gpu --hypothesis-profile=long --hypothesis-show-statistics

# Torch's caching allocator would hide accesses beyond a tensor's end. racecheck's known reports are
# explained in docs/architecture.md, and do not fail this.
test-gpu-sanitizer: has-gpu
	for tool in memcheck synccheck racecheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode $$([ $$tool = racecheck ] && echo 0 || echo 1) \
		--kernel-name kns=kernel_cutlass $(BIN)/pytest tests/kernels/test_sanitizer.py || exit; done

test-oldest-transformers: export PYTHONPATH := $(abspath $(OLDEST_DIR))
# The newer huggingface_hub in .venv announces a pytest plugin that the older one lacks.
test-oldest-transformers: export PYTEST_DISABLE_PLUGIN_AUTOLOAD := 1
test-oldest-transformers: $(OLDEST_DIR)/.ready
	$(BIN)/python -c "import transformers as t; assert t.__version__.startswith('$(OLDEST).')"
	$(BIN)/pytest $(MODEL_TESTS)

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
