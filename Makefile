VENV ?= .venv
BIN := $(VENV)/bin
PYTHON ?= python3
PYTHON_312 ?= python3.12
PROVIDER ?= cpu
NEWEST ?= .venv-newest
LOWEST ?= .venv-lowest
READY := $(VENV)/.ready
WITH_TOOLCHAINS := $(VENV)/.with-toolchains
QUICK := -q -n 2 -m "not slow and not gpu and not toolchain"
export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test test-slow test-exhaustive test-gpu test-toolchains test-newest test-lowest test-pythons \
	test-newest-python env-newest env-lowest toolchain-table cuda-table conformance projects \
	lint fuzz fuzz-loops fuzz-serving fuzz-files fuzz-beyond fuzz-layers fuzz-sums fuzz-arrays sweep sweep-numpy bench docs site

# Without their dependencies: facenet-pytorch pins an old torch, OpenVINO would bring its telemetry, and
# Ultralytics a second OpenCV.
$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[test,dev,site,webgpu]"
	$(BIN)/pip install --quiet --no-deps facenet-pytorch openvino ultralytics
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/pytest $(QUICK)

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

$(WITH_TOOLCHAINS): $(READY)
	$(BIN)/pip install --quiet --editable ".[qnn,tensorrt-rtx,tract]"
	touch $@

test-toolchains: $(WITH_TOOLCHAINS)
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

# Each has an environment of its own. torch is asked for by number, so that a pip that is held back fails.
env-newest:
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --upgrade --upgrade-strategy eager --editable ".[test,dev]" \
		torch==$$($(NEWEST)/bin/pip index versions torch 2>/dev/null | sed -n 's/^torch (\(.*\))$$/\1/p')
	$(NEWEST)/bin/pip install --quiet --upgrade --no-deps facenet-pytorch

# pip's resolver is too slow at finding releases of the tests' packages that fit beside these pins.
env-lowest:
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/pip install --quiet uv
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --editable ".[test,dev]" \
		$$($(LOWEST)/bin/python tests/support/lowest.py)
	$(LOWEST)/bin/pip install --quiet --no-deps facenet-pytorch

test-newest: env-newest
	$(NEWEST)/bin/pytest $(QUICK) $(ONLY)

test-lowest: env-lowest
	$(LOWEST)/bin/pytest $(QUICK) $(ONLY)

# What knows CPython, on each version of its table. That needs no torch.
PYTHONS ?= 3.11 3.12 3.13 3.14 3.15
test-pythons: $(PYTHONS:%=.pythons/%)
	for home in $^; do $$home/bin/python -m pytest -q --noconftest tests/_python || exit; done

.pythons/%:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ -c conda-forge "python=$*.*=*_cp*" pip
	$@/bin/python -m pip install --quiet bytecode pytest || { rm -rf $@; false; }

# The capture with torch, on the newest Python that has all of our dependencies.
NEWEST_PYTHON ?= 3.14
test-newest-python: .pythons/$(NEWEST_PYTHON)
	$(MAKE) --no-print-directory test-newest PYTHON=$</bin/python NEWEST=.venv-$(NEWEST_PYTHON) \
		ONLY="$(or $(ONLY),tests/_heap tests/exporters/from_torch)"

# `make conformance-loops` runs one suite. The longest stand first, for `make -j`.
SUITES ?= operators detectors serving trained arrays published loops traced cases traps everyday holes projects costs toolchains
conformance: $(WITH_TOOLCHAINS)
	$(MAKE) --no-print-directory $(SUITES:%=conformance-%)

conformance-%: $(READY)
	$(BIN)/python tests/conformance/run.py $(subst traced,cases --traced,$*) $(ONLY)

conformance-toolchains: $(WITH_TOOLCHAINS)
	for run in tensorrt-rtx tract qnn qnn-unprepared; do $(BIN)/python tests/conformance/toolchains.py $$run || exit; done

projects: $(READY)
	$(BIN)/pip install --quiet --upgrade --no-deps --target build/projects --requirement tests/conformance/pypi/requirements.txt
	PYTHONPATH=build/projects $(BIN)/python tests/conformance/run.py pypi --seconds 120 $(ONLY)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p stillgraph

PROGRAMS ?= 10000
LOOPS ?= 5000
SERVED ?= 2000
FILES ?= 1000
BEYOND ?= 1300
LAYERED ?= 1000
SUMS ?= 700
ARRAYS ?= 3000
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

fuzz-layers: $(READY)
	for off in merging resuming; do $(BIN)/python -W ignore tests/support/fuzz/run.py 0 $(LAYERED) --no-$$off || exit; done

fuzz-sums: $(READY)
	$(BIN)/python -W ignore tests/support/fuzz/run.py 5000000 $$((5000000 + $(SUMS)))

fuzz-arrays: $(READY)
	$(BIN)/python -W ignore tests/support/fuzz/run.py 6000000 $$((6000000 + $(ARRAYS)))

sweep-numpy: $(READY)
	$(BIN)/python tests/support/numpy_sweep.py $(NUMPY_SWEEP)

sweep: $(READY)
	$(BIN)/python tests/support/sweep.py $(SWEEP)

bench: $(READY)
	$(BIN)/python benchmarks/run.py --provider $(PROVIDER) --output build/benchmarks $(ONLY)

docs: $(READY)
	$(BIN)/python docs/operators.py > docs/operators.md
	$(BIN)/python docs/numpy_functions.py > docs/numpy_functions.md
	$(BIN)/python docs/architecture.py

site: $(READY)
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/site
