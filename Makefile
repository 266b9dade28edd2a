# Every target but gpu-check sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
export TF_CPP_MIN_LOG_LEVEL ?= 2
# By its path: make would look a bare name up before it has changed PATH.
PY := $(VENV)/bin/python

# Generated, and kept here so that the native check needs no Python.
KERNELS := tests/native/kernels
NATIVE_FILES = $(filter-out $(KERNELS)/%,$(shell find ops_cc ops_cuda tests -name '*.h' -o -name '*.cc' -o -name '*.cu*'))

.PHONY: demo build test test-passes test-full test-versions lint format bench sanitize gpu-check docs clean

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

test-passes: $(VENV)/.ready
	$(PY) -m pytest --quiet tests/compiler

test: test-passes build
	$(PY) -m pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal

test-full: test-passes build
	$(PY) -m pytest --quiet --numprocesses 2 --dist worksteal -m '' --hypothesis-profile full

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

bench: build
	$(PY) -m benchmarks

sanitize: $(VENV)/.ready
	$(VENV)/bin/cmake -S . -B build/sanitize -GNinja -DGRADSMITH_SANITIZE=ON
	$(VENV)/bin/cmake --build build/sanitize
	build/sanitize/check_emulator $(KERNELS) build/sanitize/kernels

docs: build
	$(PY) tools/list_ops.py > docs/ops.md
	$(PY) tools/emit_kernels.py $(KERNELS)

clean:
	rm -rf build python_ops/gradsmith/*.so python_ops/gradsmith/include

# gpu-check needs nvcc and a GPU, and neither Python nor CMake.
NVCC ?= nvcc
CUDA_ARCH ?= native
GPU_SOURCES := $(wildcard ops_cc/core/*.cc ops_cc/core/ops/*.cc ops_cc/cpu/*.cc ops_cuda/*.cu) \
	ops_cc/cpu/isa/variant.cc $(wildcard tests/native/*.cc)
GPU_FLAGS := -std=c++17 -O2 -arch=$(CUDA_ARCH) --fmad=false -Xcompiler -ffp-contract=off \
	-Iops_cc -Iops_cuda -DGS_ON_GPU

build/gpu/ops_cc/cpu/isa/variant.cc.o: GPU_FLAGS += -DGS_TARGET=baseline

build/gpu/%.o: % $(filter %.h %.cuh,$(NATIVE_FILES))
	@mkdir -p $(@D)
	$(NVCC) $(GPU_FLAGS) -c $< -o $@

build/gpu/$(KERNELS)/%.cc.bin: $(KERNELS)/%.cc $(filter %.h,$(NATIVE_FILES))
	@mkdir -p $(@D)
	$(NVCC) $(GPU_FLAGS) -DGS_TARGET=baseline -Xcompiler -fPIC,-fvisibility=hidden -shared $< -o $@

build/gpu/$(KERNELS)/%.cu.bin: $(KERNELS)/%.cu $(filter %.h,$(NATIVE_FILES))
	@mkdir -p $(@D)
	$(NVCC) $(GPU_FLAGS) -cubin $< -o $@

build/gpu/check: $(GPU_SOURCES:%=build/gpu/%.o) | $(patsubst %,build/gpu/%.bin,$(wildcard $(KERNELS)/*))
	$(NVCC) -arch=$(CUDA_ARCH) $^ -o $@

gpu-check: build/gpu/check
	build/gpu/check $(KERNELS) build/gpu/$(KERNELS)
