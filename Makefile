# make test PYTHON=python3.13     another interpreter, in a virtual environment of its own
# make test TORCH=installed       use the torch that this interpreter already has, not the pinned one
# make test-with TORCH_RELEASE=2.11 PYTHON_RELEASE=3.12     by default the newest torch, and the Python of `make test`
PYTHON ?= python3
TORCH ?= pinned
EXTRAS ?= test
TESTS ?= tests

VERSION := $(shell "$(PYTHON)" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
VENV ?= $(if $(filter python3,$(PYTHON)),.venv,.venv-$(VERSION))
PYTHON_RELEASE ?= $(BIN)/python
OTHER = .venv-torch$(TORCH_RELEASE)-$(notdir $(PYTHON_RELEASE))
PYTEST := -m pytest -q -n auto --maxprocesses 4 --dist loadfile
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check $(if $(filter pinned,$(TORCH)),-c constraints.txt)
NATIVE := $(shell find framejit -name '*.c' -o -name '*.h')
SWEEPS := architectures cpython_tests python_programs threads operators bad_data speed gradients derivatives nestings \
	tensor_programs shapes templates ulps aliasing faults sanitizer adoption

TORCH_RELEASES := 2.11 2.12 2.13 2.14 2.15 2.16
PYTHON_RELEASES := 3.11 3.12 3.13 3.14 3.14t 3.15

.PHONY: demo test test-with matrix wheel lint conformance bench gpu-check
.PRECIOUS: $(VENV)/extra-%

demo: $(VENV)/extra-demo
	$(BIN)/python examples/demo.py

test: $(addprefix $(VENV)/extra-,$(EXTRAS)) $(VENV)/installed
	$(BIN)/python $(PYTEST) $(TESTS)

# Nothing but torch is pinned here, so these get what a user would. transformers needs safetensors, which has no wheel
# for free-threaded Python.
test-with: $(VENV)/extra-release
	$(BIN)/uv venv --quiet --allow-existing --python $(PYTHON_RELEASE) $(OTHER)
	$(BIN)/uv pip install --quiet --python $(OTHER) --upgrade-package torch --reinstall-package framejit \
		-e '.[test$(if $(filter 3.%t,$(PYTHON_RELEASE)),-core)]' 'torch$(if $(TORCH_RELEASE),==$(TORCH_RELEASE).*)'
	$(OTHER)/bin/python $(PYTEST) $(TESTS)

matrix:
	@failed=; for choice in $(TORCH_RELEASES:%=TORCH_RELEASE=%) $(PYTHON_RELEASES:%=PYTHON_RELEASE=%); do \
	echo "== $$choice"; $(MAKE) test-with $$choice || failed="$$failed $$choice"; done; \
	[ -z "$$failed" ] || { echo "failed with$$failed"; exit 1; }

# Built from a source archive, so that nothing left in this folder gets in. It is tried before it goes to dist/.
wheel: $(VENV)/extra-release
	rm -rf build/wheel
	$(BIN)/uv build --quiet --python $(BIN)/python --out-dir build/wheel
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir build/wheel/repaired build/wheel/*.whl
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target build/wheel/site build/wheel/repaired/*.whl
	cd build/wheel/site && FRAMEJIT_STRICT=1 "$(abspath $(BIN))/python" -c \
		'import framejit, torch; f = framejit.jit(lambda x: x + 1); f(torch.ones(9)); assert framejit.stats(f).kernels'
	mkdir -p dist && cp build/wheel/repaired/*.whl dist

lint: $(VENV)/extra-lint $(VENV)/extra-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m pytest -q tests/test_layering.py

# torchvision decides which torch is installed, so these libraries get an environment of their own.
.venv-libraries/installed: pyproject.toml setup.py $(NATIVE) | $(VENV)/extra-release
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --reinstall-package framejit -e '.[libraries]'
	touch $@

conformance: $(VENV)/extra-test $(VENV)/extra-adoption .venv-libraries/installed
	@status=0; for sweep in $(SWEEPS); do echo "== $$sweep"; $(BIN)/python -m conformance.$$sweep || status=1; done; \
	echo "== libraries"; .venv-libraries/bin/python -m conformance.libraries || status=1; \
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
