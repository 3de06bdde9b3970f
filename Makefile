VENV ?= .venv
BIN := $(VENV)/bin
PYTHON ?= python3
READY := $(VENV)/.ready
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-slow test-exhaustive test-gpu test-toolchains lint fuzz fuzz-loops sweep bench docs

# Without their dependencies: facenet-pytorch pins an old torch, and OpenVINO would bring its telemetry.
$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[test,dev,webgpu]"
	$(BIN)/pip install --quiet --no-deps facenet-pytorch openvino
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py build/ssd300.onnx

test: $(READY)
	$(BIN)/pytest -q -n 2 -m "not slow and not gpu and not toolchain"

test-slow: $(READY)
	$(BIN)/pytest -q -n 2 -m "slow and not exhaustive"

test-exhaustive: $(READY)
	$(BIN)/pytest -q -m exhaustive

test-gpu: $(READY)
	$(BIN)/pytest -q -s -m gpu

test-toolchains: $(READY)
	$(BIN)/pip install --quiet --editable ".[toolchains]"
	$(BIN)/pytest -q -n 2 -m toolchain

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p stillgraph

PROGRAMS ?= 10000
LOOPS ?= 5000
fuzz: $(READY)
	$(BIN)/python -W ignore tests/support/fuzz/run.py 0 $(PROGRAMS)

fuzz-loops: $(READY)
	$(BIN)/python -W ignore tests/support/fuzz/run.py 1000000 $$((1000000 + $(LOOPS)))

sweep: $(READY)
	$(BIN)/python tests/support/sweep.py $(SWEEP)

PROVIDER ?= cpu
bench: $(READY)
	$(BIN)/python benchmarks/run.py --provider $(PROVIDER) --output build/benchmarks $(ONLY)

docs: $(READY)
	$(BIN)/python docs/operators.py > docs/operators.md
	$(BIN)/python docs/architecture.py
