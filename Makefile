# make test PYTHON=python3.13     another interpreter, in a virtual environment of its own
# make test TORCH=installed       use the torch that this interpreter already has, not the pinned one
PYTHON ?= python3
TORCH ?= pinned
EXTRAS ?= test
TESTS ?= tests

VERSION := $(shell "$(PYTHON)" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
VENV ?= $(if $(filter python3,$(PYTHON)),.venv,.venv-$(VERSION))
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check $(if $(filter pinned,$(TORCH)),-c constraints.txt)
NATIVE := $(shell find framejit -name '*.c' -o -name '*.h')
SWEEPS := architectures cpython_tests python_programs threads operators gradients tensor_programs shapes templates ulps \
	aliasing sanitizer adoption

.PHONY: demo test lint conformance bench gpu-check
.PRECIOUS: $(VENV)/extra-%

demo: $(VENV)/extra-demo
	$(BIN)/python examples/demo.py

test: $(addprefix $(VENV)/extra-,$(EXTRAS)) $(VENV)/installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile $(TESTS)

lint: $(VENV)/extra-lint $(VENV)/extra-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m pytest -q tests/test_layering.py

conformance: $(VENV)/extra-test $(VENV)/extra-adoption
	@status=0; for sweep in $(SWEEPS); do echo "== $$sweep"; $(BIN)/python -m conformance.$$sweep || status=1; done; \
	exit $$status

bench: $(VENV)/extra-bench
	$(BIN)/python -m benchmarks $(ARGS)

gpu-check: $(VENV)/extra-test $(VENV)/extra-gpu
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "torch sees no CUDA device"'
	$(BIN)/python -m pytest -q -m cuda tests
	$(BIN)/python -m benchmarks --device cuda $(ARGS)

$(BIN)/python:
	"$(PYTHON)" -m venv $(if $(filter installed,$(TORCH)),--system-site-packages) $(VENV)

$(VENV)/installed: pyproject.toml setup.py constraints.txt $(NATIVE) | $(BIN)/python
	$(INSTALL) -e .
	$(BIN)/python -m compileall -q framejit
	touch $@

$(VENV)/extra-%: pyproject.toml constraints.txt | $(VENV)/installed
	$(INSTALL) -e '.[$*]'
	touch $@
