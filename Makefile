PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
IN_VENV = PATH="$(abspath $(BIN)):$$PATH"
CYTHON := $(shell find pyx -name '*.pyx' -o -name '*.pxd')
# setup.py knows what changed. These builds keep their symbols, so they stay out of a wheel.
COMPILE := $(BIN)/python setup.py --quiet build_ext --inplace --build-lib build/in-place
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal
QUICK_TESTS := $(addprefix tests/ops/test_,operators.py activations.py values.py arrays.py) \
  $(filter-out %/test_memory.py %/test_threads.py,$(wildcard tests/cpu/test_*.py))

.PHONY: build quick test test-16-lanes test-cuda test-peers test-slow sanitize lint bench bench-cliffs bench-cores bench-toy bench-gpu demo train fine-tune train-unet

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Puts pkg/ on the path and installs the build tools, but compiles nothing.
$(VENV)/installed: pyproject.toml | $(BIN)/python
	NDNN_BUILD_ISAS=none $(BIN)/pip install --quiet --editable ".[models,build]"
	$(BIN)/python -m compileall -q pkg
	touch $@

# $(VENV)/extra-NAME installs one extra of pyproject.toml.
$(VENV)/extra-%: $(VENV)/installed
	$(BIN)/python -c "import importlib.metadata as m; \
	  print(*(r.partition(';')[0] for r in m.requires('ndnn') if r.endswith('extra == \"$*\"')), sep='\n')" > $@.txt
	$(BIN)/pip install --quiet --requirement $@.txt
	touch $@

build: $(VENV)/installed
	NDNN_BUILD_ISAS="$${NDNN_BUILD_ISAS:-native}" $(COMPILE)

# After an edit, on this CPU's best instruction set alone. For example: make quick ARGS="-k pool"
quick: $(VENV)/extra-test
	NDNN_BUILD_ISAS=best $(COMPILE)
	$(PYTEST) --quiet --exitfirst --backend=best --effort=0.3 $(QUICK_TESTS) $(ARGS)

demo: build
	$(BIN)/python -m ndnn classify --time

# For example: make train ARGS="--seed 1"
train: build $(VENV)/extra-train
	$(BIN)/python examples/train_digits.py --plot build/loss.png $(ARGS)

# For example: make fine-tune ARGS="my-photos --epochs 10"
fine-tune: build $(VENV)/extra-train
	$(BIN)/python examples/fine_tune.py --output build/fine-tuned $(ARGS)

train-unet: build $(VENV)/extra-train
	$(BIN)/python examples/train_unet.py $(ARGS)

test: build $(VENV)/extra-test
	$(PYTEST) --ignore tests/cuda

# AVX-512's tiles, on a CPU that lacks it.
test-16-lanes: $(VENV)/extra-test
	$(IN_VENV) scripts/test-16-lanes $(ARGS)

# The CUDA back end with no GPU: NVRTC, and the emulator in both thread orders.
test-cuda: build $(VENV)/extra-test $(VENV)/extra-nvrtc
	$(PYTEST) --backend=emulator --backend=emulator-reversed

test-peers: build $(VENV)/extra-test $(VENV)/extra-peers
	$(BIN)/pytest -m peers

# Arrays of over 2**31 elements, and 100,000 generated calls.
test-slow: build $(VENV)/extra-test
	$(BIN)/pytest -m slow

sanitize: $(VENV)/extra-test
	$(IN_VENV) scripts/sanitize $(ARGS)

lint: $(VENV)/extra-lint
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
bench: build $(VENV)/peers
	$(BIN)/python -m benchmarks --output build/bench/cpu $(ARGS)

# Ways of use that could be far slower than a close neighbour. For example: make bench-cliffs ARGS=long_windows
bench-cliffs: build $(VENV)/peers
	$(BIN)/python -m benchmarks.cliffs $(ARGS)

# Networks on 4 to 64 simulated cores. For example: make bench-cores ARGS="training --worst 10"
bench-cores: build $(VENV)/extra-text
	$(BIN)/python -m benchmarks.cores $(ARGS)

# With the environment's own Python, which must have the packages that docs/gpu.md lists.
bench-gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

bench-toy: build $(VENV)/extra-text
	$(BIN)/python -m benchmarks --toy
	$(BIN)/python -m benchmarks --toy --seed 1

# Packaging and portability, such as check-wheel. scripts/check lists them.
check-%: $(VENV)/extra-package
	$(IN_VENV) scripts/check $*

# Without this, make would delete the stamps that only a pattern rule asks for.
.PRECIOUS: $(VENV)/extra-%
