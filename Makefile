VENV ?= .venv
BIN := $(VENV)/bin
PYTHON ?= python3
PYTHON_312 ?= python3.12
PROVIDER ?= cpu
READY := $(VENV)/.ready
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-slow test-exhaustive test-gpu test-toolchains test-lowest toolchain-table cuda-table \
	lint fuzz fuzz-loops fuzz-serving fuzz-files fuzz-beyond fuzz-sums sweep bench docs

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
	$(BIN)/pytest -q -m "exhaustive and not toolchain"

test-gpu: $(READY)
ifneq ($(filter cuda tensorrt,$(PROVIDER)),)
	$(BIN)/pip install --quiet --editable ".[$(PROVIDER)]"
	$(BIN)/pip install --quiet --force-reinstall --no-deps onnxruntime-gpu
endif
	STILLGRAPH_TEST_PROVIDER=$(PROVIDER:cpu=gpu) $(BIN)/pytest -q -s -m gpu

test-toolchains: $(READY)
	$(BIN)/pip install --quiet --editable ".[qnn,tensorrt-rtx,tract]"
	$(BIN)/pytest -q -n 2 -m "toolchain and not exhaustive"

.toolchains/litert:
	$(PYTHON_312) -m venv $@ && $@/bin/pip install --quiet "onnx2tf>=2.6" || { rm -rf $@; false; }

# Without its pin of torch, which it needs only to import, and of OpenCV's build with windows.
.toolchains/rknn:
	$(PYTHON) -m venv $@ && $@/bin/pip install --quiet --no-deps "rknn-toolkit2>=2.5" && $@/bin/pip install --quiet \
		"numpy<=1.26.4" "onnx<=1.18" "protobuf<=4.25.4" "opencv-python-headless<4.12" "setuptools<80" torch==2.13.0 \
		fast-histogram onnxruntime psutil ruamel.yaml scipy tqdm || { rm -rf $@; false; }

# Runs models in every toolchain, fails if one is wrong there, and writes the table of docs/targets.md.
toolchain-table: export STILLGRAPH_LITERT_PYTHON := $(CURDIR)/.toolchains/litert/bin/python
toolchain-table: export STILLGRAPH_RKNN_PYTHON := $(CURDIR)/.toolchains/rknn/bin/python
toolchain-table: $(READY) .toolchains/litert .toolchains/rknn
	$(BIN)/pip install --quiet --editable ".[qnn,tensorrt-rtx,tract,iree]"
	$(BIN)/python docs/toolchains.py $(ONLY)
	STILLGRAPH_TEST_RECIPES="litert iree rknn" $(BIN)/pytest -q tests/test_toolchains.py -k "recipe or every_detector"

cuda-table: $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/onnxruntime-gpu onnxruntime-gpu
	$(BIN)/python tests/support/cuda_kernels.py build/onnxruntime-gpu > stillgraph/_base/cuda_kernels.py

# The lowest versions that pyproject.toml allows, in front of the environment's own. torch stays.
test-lowest: $(READY)
	rm -rf build/lowest
	$(BIN)/pip install --quiet --no-deps --target build/lowest $$($(BIN)/python tests/support/lowest.py)
	PYTHONPATH=$(CURDIR)/build/lowest $(BIN)/pytest -q -n 2 -m "not slow and not gpu and not toolchain" $(ONLY)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p stillgraph

PROGRAMS ?= 10000
LOOPS ?= 5000
SERVED ?= 2000
FILES ?= 1000
BEYOND ?= 1300
SUMS ?= 700
fuzz: $(READY)
	$(BIN)/python -W ignore tests/support/fuzz/run.py 0 $(PROGRAMS)

fuzz-loops: $(READY)
	$(BIN)/python -W ignore tests/support/fuzz/run.py 1000000 $$((1000000 + $(LOOPS)))

fuzz-serving: $(READY)
	$(BIN)/python -W ignore tests/support/fuzz/run.py 2000000 $$((2000000 + $(SERVED)))

fuzz-files: $(READY)
	$(BIN)/python -W ignore tests/support/fuzz/run.py 3000000 $$((3000000 + $(FILES)))

fuzz-beyond: $(READY)
	$(BIN)/python -W ignore tests/support/fuzz/run.py 4000000 $$((4000000 + $(BEYOND)))

fuzz-sums: $(READY)
	$(BIN)/python -W ignore tests/support/fuzz/run.py 5000000 $$((5000000 + $(SUMS)))

sweep: $(READY)
	$(BIN)/python tests/support/sweep.py $(SWEEP)

bench: $(READY)
	$(BIN)/python benchmarks/run.py --provider $(PROVIDER) --output build/benchmarks $(ONLY)

docs: $(READY)
	$(BIN)/python docs/operators.py > docs/operators.md
	$(BIN)/python docs/architecture.py
