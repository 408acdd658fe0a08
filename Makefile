PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
IN_VENV = PATH="$(abspath $(BIN)):$$PATH"
CYTHON := $(wildcard pyx/*/*.pyx pyx/*/*.pxd)
SOURCES := pyproject.toml setup.py $(CYTHON) $(wildcard pyx/*/*.h)

.PHONY: build test test-cuda test-peers test-slow sanitize lint bench bench-cliffs bench-toy bench-gpu demo

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/built: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[models]"
	$(BIN)/python -m compileall -q pkg
	touch $@

# $(VENV)/extra-NAME installs one extra of pyproject.toml without building again.
$(VENV)/extra-%: pyproject.toml | $(VENV)/built
	$(BIN)/python -c "import importlib.metadata as m; \
	  print(*(r.partition(';')[0] for r in m.requires('ndnn') if r.endswith('extra == \"$*\"')), sep='\n')" > $@.txt
	$(BIN)/pip install --quiet --requirement $@.txt
	touch $@

build: $(VENV)/built

demo: $(VENV)/built
	$(BIN)/python -m ndnn classify --time

test: $(VENV)/built $(VENV)/extra-test
	$(BIN)/pytest --ignore tests/cuda

# The CUDA back end with no GPU: NVRTC, and the emulator in both thread orders.
test-cuda: $(VENV)/built $(VENV)/extra-test $(VENV)/extra-nvrtc
	$(BIN)/pytest --backend=emulator --backend=emulator-reversed

test-peers: $(VENV)/built $(VENV)/extra-test $(VENV)/extra-peers
	$(BIN)/pytest -m peers

# Arrays of over 2**31 elements, and 100,000 generated calls.
test-slow: $(VENV)/built $(VENV)/extra-test
	$(BIN)/pytest -m slow

sanitize: $(VENV)/extra-test $(VENV)/extra-package
	$(IN_VENV) scripts/sanitize $(ARGS)

lint: $(VENV)/built $(VENV)/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(IN_VENV) cython-lint $(CYTHON)
	$(BIN)/mypy

# ncnn asks for OpenCV, which it does not need here. OpenVINO works without its telemetry.
$(VENV)/peers: $(VENV)/extra-bench
	$(BIN)/pip install --quiet --no-deps ncnn
	$(BIN)/pip uninstall --quiet --yes openvino-telemetry
	touch $@

# For example: make bench ARGS="conv pool --seed 1 --check"
bench: $(VENV)/built $(VENV)/peers
	$(BIN)/python -m benchmarks --output build/bench/cpu $(ARGS)

# Ways of use that could be far slower than a close neighbour. For example: make bench-cliffs ARGS=long_windows
bench-cliffs: $(VENV)/built $(VENV)/peers
	$(BIN)/python -m benchmarks.cliffs $(ARGS)

# With the environment's own Python, which must have the packages that docs/gpu.md lists.
bench-gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

bench-toy: $(VENV)/built
	$(BIN)/python -m benchmarks --toy
	$(BIN)/python -m benchmarks --toy --seed 1

# Packaging and portability, such as check-wheel. scripts/check lists them.
check-%: $(VENV)/extra-package
	$(IN_VENV) scripts/check $*

# Without this, make would delete the stamps that only a pattern rule asks for.
.PRECIOUS: $(VENV)/extra-%
