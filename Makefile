# Every target but gpu-check and gpu-bench sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV := .venv
# The machine's own, which has its PyTorch.
CARD_PYTHON := $(shell command -v $(PYTHON))
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
export TF_CPP_MIN_LOG_LEVEL ?= 2
# By its path: make would look a bare name up before it has changed PATH.
PY := $(VENV)/bin/python

# Generated, and kept here so that the native check needs no Python.
KERNELS := tests/native/kernels
NATIVE_FILES = $(filter-out $(KERNELS)/%,$(shell find benchmarks gpu_kit ops_cc ops_cuda tests -name '*.h' -o -name '*.cc' -o -name '*.cu*'))

.PHONY: demo build libraries test test-passes test-full test-versions lint format bench sanitize docs clean
.PHONY: test-aarch64 wheel
.PHONY: gpu-kit gpu-audit gpu-library gpu-check gpu-bench

demo: build
	$(PY) main.py

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install --quiet 'pip>=25.1'
	$(PY) -m pip install --quiet --group dev
	echo '$(CURDIR)/python_ops' > "$$($(PY) -c 'import site; print(site.getsitepackages()[0])')/gradsmith.pth"
	touch $@

build: $(VENV)/.ready
	$(PY) setup.py --quiet build_ext --inplace

libraries: $(VENV)/.ready
	$(PY) -m pip install --quiet --no-deps --group libraries

test-passes: $(VENV)/.ready
	$(PY) -m pytest --quiet --numprocesses auto --maxprocesses 4 tests/compiler

test: test-passes build
	$(PY) -m pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal

test-full: test-passes build libraries
	$(PY) -m pytest --quiet --numprocesses 2 --dist worksteal -m '' --hypothesis-profile full
	$(MAKE) sanitize test-aarch64

test-versions: $(VENV)/.ready
	$(PY) tools/check_versions.py

lint: $(VENV)/.ready
	$(PY) -m ruff check
	$(PY) -m ruff format --check
	$(PY) -m mypy
	$(VENV)/bin/lint-imports --no-cache
	@$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE_FILES)

format: $(VENV)/.ready
	$(PY) -m ruff format
	@$(VENV)/bin/clang-format -i $(NATIVE_FILES)

bench: build libraries
	$(PY) -m benchmarks

sanitize: $(VENV)/.ready
	$(VENV)/bin/cmake -S . -B build/sanitize -GNinja -DGRADSMITH_CHECK=ON -DGRADSMITH_SANITIZE=ON
	$(VENV)/bin/cmake --build build/sanitize
	build/sanitize/check_emulator $(KERNELS) build/sanitize/kernels

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-aarch64: $(VENV)/.ready
	$(VENV)/bin/cmake -S . -B build/aarch64 -GNinja -DGRADSMITH_CHECK=ON -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	$(VENV)/bin/cmake --build build/aarch64
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/aarch64/check_emulator $(KERNELS) build/aarch64/kernels

# TensorFlow's libraries stay out of it: they are loaded before ours.
WHEELS ?= dist
wheel: $(VENV)/.ready
	$(PY) -m pip install --quiet --group wheel
	rm -rf build/wheel
	CUDAARCHS=$${CUDAARCHS:-all} $(PY) -m build --no-isolation --outdir build/wheel
	$(PY) -m auditwheel repair --exclude 'libtensorflow*' --exclude '_pywrap*' --wheel-dir $(WHEELS) build/wheel/*.whl

docs: build
	$(PY) tools/list_ops.py > docs/ops.md
	$(PY) tools/emit_kernels.py $(KERNELS)

clean:
	rm -rf build python_ops/gradsmith/*.so python_ops/gradsmith/include

# The kit proves and times the CUDA side on a machine without TensorFlow. See docs/gpu.md.
KIT ?= build/kit/kit.npz
REPORTS ?= build/reports
EMULATOR := build/native/libgradsmith_emulator.so

gpu-kit: build
	$(PY) -m gpu_kit.record $(KIT)

gpu-audit: build
	$(PY) -m gpu_kit.audit $(KIT) $(EMULATOR) --report $(REPORTS)/audit.md $(OPTIONS)

gpu-library:
	cmake -S . -B build/gpu -DGRADSMITH_KIT=ON
	cmake --build build/gpu --parallel $$(nproc)

gpu-check gpu-bench: gpu-%: gpu-library
	$(CARD_PYTHON) -m gpu_kit.$* $(KIT) build/gpu/libgradsmith_kit.so --report $(REPORTS)/$*.md $(OPTIONS)
