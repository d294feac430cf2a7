# Each target sets up all that it needs, in .venv and build/. See docs/development.md.
PYTHON ?= python3
CUDA ?= AUTO
CUDA_OPTIMIZE ?= ON
CMAKE_ARGS ?=
PYTEST_ARGS ?=
# A process each: under compute-sanitizer, closed communicators' memory adds up until the GPU is full.
MEMCHECK ?= sums formats plans errors shapes low_latency
NODES ?= 2x2 2x8 3+5 4x2 8x1 interleaved
FUZZ_SECONDS ?= 10
# For test-torch: a release such as 2.14, or empty for the newest, and where to install it.
TORCH ?=
TORCH_VENV ?= build/torch$(TORCH)
# For wheels. Each is the first of its major version that compiles for Blackwell.
WHEEL_CUDA ?= 12.8 13.0

BIN := $(CURDIR)/.venv/bin
PIP_INSTALL := "$(BIN)/python" -m pip install --disable-pip-version-check
export PATH := $(BIN):$(PATH)
export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)
export CMAKE_CUDA_COMPILER_LAUNCHER ?= $(CMAKE_CXX_COMPILER_LAUNCHER)
CONFIGURE := "$(BIN)/cmake" -S . -G Ninja --log-level=WARNING -DFERRY_PYTHON=ON \
  -DFERRY_BUILD_TESTS=ON -DPython_EXECUTABLE="$(BIN)/python" $(CMAKE_ARGS)

# Points the virtual environment $1 at python/, where `build` puts the native code. A plain path
# replaces the editable install's import hook, which would win over the sanitizers' PYTHONPATH.
define install_editable
@"$1/bin/pip" install --disable-pip-version-check --quiet --no-warn-conflicts --no-build-isolation -e . \
  -Cwheel.cmake=false -Cwheel.py-api=py3 -Ceditable.mode=inplace
@echo "$(CURDIR)/python" | cat - python/ferry_ep_hooks.pth | tee "$1"/lib/*/site-packages/*ferry_ep*.pth > /dev/null
endef

.PHONY: demo test build test-wheel test-release lint format sanitize sanitize-address sanitize-thread clean \
  memcheck prerequisites setup clients sanitize-brief lint-brief test-nodes test-nodes-brief test-rdma fuzz model \
  test-hybrid test-serving test-torch wheels build-tests
.NOTPARALLEL:

demo: build
	@"$(BIN)/ferry-ep" bench

test: build-tests
	@"$(BIN)/ctest" --test-dir build/dev --output-on-failure --no-tests=error
	@"$(BIN)/pytest" --nodes 1 --nodes rotate $(PYTEST_ARGS)

test-nodes: build
	@for way in "--ucx pip" "--ucx system" "--ucx pip --netns"; do \
	  echo "-- $$way"; "$(BIN)/pytest" $(NODES:%=--nodes %) $$way $(PYTEST_ARGS) || exit; done

test-nodes-brief: build
	@"$(BIN)/pytest" --nodes rotate --ucx system --netns tests/internode/test_nodes_*.py \
	  tests/faults/test_peers.py tests/training/test_portable.py $(PYTEST_ARGS)

test-rdma: build .venv/release.stamp
	@tests/rdma/run $(PYTEST_ARGS)

test-torch: TORCH_BIN = $(abspath $(TORCH_VENV))/bin
test-torch: build
	@"$(BIN)/python" -m venv "$(TORCH_VENV)"
	@"$(TORCH_BIN)/pip" install --quiet "pip>=25.1"
	@"$(TORCH_BIN)/pip" install --quiet --no-warn-conflicts --upgrade --group build --group test-tools \
	  --group clients "torch$(if $(TORCH),==$(TORCH).*)"
	@"$(TORCH_BIN)/pip" install --quiet --upgrade --no-deps --group clients-bare
	$(call install_editable,$(TORCH_VENV))
	@"$(TORCH_BIN)/python" -c 'import torch; print("-- torch", torch.__version__)'
	@PATH="$(TORCH_BIN):$$PATH" pytest $(PYTEST_ARGS)

test-hybrid: build build/hybrid/stamp
	@PYTHONPATH=python:build/hybrid/clients build/hybrid/bin/python -m pytest -m slow \
	  tests/deepep/test_deepep_hybrid_clients.py $(PYTEST_ARGS)

test-serving: build build/serving/stamp
	@build/serving/bin/python -m pytest tests/serving $(PYTEST_ARGS)

build: .venv/dev.stamp
	@$(CONFIGURE) -B build/dev -DFERRY_CUDA=$(CUDA) -DFERRY_CUDA_OPTIMIZE=$(CUDA_OPTIMIZE)
	@"$(BIN)/cmake" --build build/dev --target _native
	@rm -f python/ferry_ep/*.so
	@"$(BIN)/cmake" --install build/dev --component python --prefix python > /dev/null
	@echo; cat build/dev/back-ends.txt; echo

build-tests: build
	@"$(BIN)/cmake" --build build/dev

test-wheel: .venv/dev.stamp
	@scripts/check-wheel

wheels:
	@scripts/build-wheels build/wheels $(WHEEL_CUDA)
	@scripts/check-manylinux build/wheels

test-release: prerequisites wheels
	@scripts/check-release "$(PYTHON)"

lint-brief: export BRIEF := 1
lint lint-brief: .venv/lint.stamp
	@$(CONFIGURE) -B build/$@ -DFERRY_CUDA=$(CUDA) -DCMAKE_UNITY_BUILD=$(if $(BRIEF),ON,OFF)
	@scripts/lint build/$@

format: .venv/lint.stamp
	@scripts/format

sanitize: sanitize-address sanitize-thread
sanitize-brief: sanitize
sanitize-brief: export BRIEF := 1
sanitize-address: SANITIZERS := address,undefined
sanitize-thread: SANITIZERS := thread
sanitize-thread: BRIEF_TARGETS := --target _native ferry_link_tests
sanitize-address sanitize-thread: .venv/dev.stamp
	@$(CONFIGURE) -B build/$@ -DFERRY_CUDA=OFF -DFERRY_SANITIZE=$(SANITIZERS)
	@"$(BIN)/cmake" --build build/$@ $(if $(BRIEF),$(BRIEF_TARGETS))
	@scripts/sanitize build/$@ $(SANITIZERS) $(PYTEST_ARGS)

memcheck: build
	@for topic in $(MEMCHECK); do scripts/memcheck tests/*/test_$$topic.py $(PYTEST_ARGS) || exit; done

fuzz:
	@scripts/fuzz $(FUZZ_SECONDS)

model:
	@scripts/model-check

setup: .venv/lint.stamp

clients: .venv/clients.stamp

clean:
	rm -rf build python/ferry_ep/*.so

prerequisites:
	@scripts/prerequisites "$(PYTHON)" "$(CXX)"

.venv/dev.stamp: pyproject.toml | prerequisites
	@echo "Setting up .venv. The first time, this downloads PyTorch and takes a few minutes."
	@test -x "$(BIN)/pip" || "$(PYTHON)" -m venv .venv
	@$(PIP_INSTALL) --quiet "pip>=25.1"
	@$(PIP_INSTALL) --quiet --group build --group test
	$(call install_editable,.venv)
	@touch $@

.venv/lint.stamp: .venv/dev.stamp
	@$(PIP_INSTALL) --quiet --group lint
	@touch $@

.venv/release.stamp: .venv/dev.stamp
	@$(PIP_INSTALL) --quiet --group release
	@touch $@

.venv/clients.stamp: .venv/dev.stamp
	@$(PIP_INSTALL) --quiet --group clients
	@$(PIP_INSTALL) --quiet --no-deps --group clients-bare
	@touch $@

# An environment that also sees .venv, so that torch is not installed twice.
# Megatron has wheels only from Python 3.12 on, but the code under test runs on 3.11 too.
build/hybrid/stamp: pyproject.toml | .venv/dev.stamp
	@"$(BIN)/python" -m venv --clear --without-pip $(@D)
	@"$(BIN)/python" -m pip --python $(@D)/bin/python install --quiet --group hybrid
	@$(PIP_INSTALL) --quiet --no-deps --no-compile --python-version 3.12 --only-binary :all: \
	  --target $(@D)/clients --group hybrid-bare
	@touch $@

build/serving/stamp: tests/serving/requirements.txt .venv/clients.stamp
	@"$(BIN)/python" -m venv --clear --without-pip $(@D)
	@echo "import site; site.addsitedir('$$(echo "$(CURDIR)"/.venv/lib/*/site-packages)')" \
	  > "$$(echo $(@D)/lib/*/site-packages)/base.pth"
	@$(@D)/bin/python -m pip install --disable-pip-version-check --quiet --no-deps --no-compile -r $<
	@touch $@
