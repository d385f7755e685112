# make            the library and the regard command, in build/
# make run        checks and times one problem, on the GPU if there is one
# make test       every test that needs no GPU
# make test-cpu-long   the CPU engine under sanitizers, emulation and the fuzzer, at length
# make test-gpu   the GPU tests, with the python3 on PATH and no network
# make test-vllm  the vLLM plug-in, inside vLLM on the CPU; installs 9 GB into .venv-vllm
# make test-vllm-gpu  the same on a GPU, with CUDA graphs
# make check-blackwell  checks the blackwell engine on an sm_100, sm_103 or sm_107 GPU, then times it beside mma
# make lint       clang-format, clang-tidy, ruff and mypy
# make format     rewrites the code as they want it
#
# test, lint and format set up .venv, unless PYTHON names an interpreter that has tests/requirements.txt.
# PYTEST_ARGS goes to pytest, as in: make test PYTEST_ARGS='-k sim-hopper'

BUILD ?= build
WORKERS ?= 2
GPU_WORKERS ?= 8
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

ifdef PYTHON
GPU_PYTHON := $(PYTHON)
else
PYTHON := $(CURDIR)/.venv/bin/python
GPU_PYTHON := python3
ENVIRONMENT := .venv/ready
endif

export REGARD_BUILD := $(abspath $(BUILD))
C_FILES = $(shell find include src kernels cli python examples tests -name '*.[ch]' -o -name '*.cu')
GENERATOR = $(if $(wildcard $(BUILD)/CMakeCache.txt),,$(if $(shell command -v ninja),-G Ninja))
CLANG_FORMAT = $(firstword $(wildcard $(dir $(PYTHON))clang-format) clang-format)
CORES_SHARED := OMP_NUM_THREADS=1

# A build folder that was copied from elsewhere names that place's paths, so it starts afresh.
define build
	@grep -qsxF 'CMAKE_HOME_DIRECTORY:INTERNAL=$(CURDIR)' $(BUILD)/CMakeCache.txt || \
		rm -rf $(BUILD)/CMakeCache.txt $(BUILD)/CMakeFiles
	cmake -S . -B $(BUILD) $(GENERATOR) --log-level=WARNING $(1)
	cmake --build $(BUILD) --parallel $(JOBS)
endef
for_tests = -DREGARD_TESTS=ON -DPython_EXECUTABLE="$$(command -v $(1))"

.PHONY: all run test test-c test-python test-build test-cpu-long test-gpu gpu-suite memcheck format clean
.PHONY: test-vllm test-vllm-gpu vllm-wheel check-blackwell lint lint-format lint-ruff lint-mypy lint-tidy

all:
	$(call build)

run: all
	$(BUILD)/regard bench

.venv/ready: tests/requirements.txt
	python3 -m venv .venv
	.venv/bin/python -m pip install --quiet uv
	.venv/bin/uv pip install --quiet --python .venv/bin/python -r $< || .venv/bin/python -m pip install -r $<
	touch $@

test-build: $(ENVIRONMENT)
	$(call build,$(call for_tests,$(PYTHON)))

# The newest NVRTC and the oldest, beside the one that torch pins. Without them, the tests that need them skip.
$(BUILD)/nvrtc: | $(ENVIRONMENT)
	-$(PYTHON) -m pip install --quiet --no-deps --target $@ 'nvidia-cuda-nvrtc>=13.4,<14'

$(BUILD)/nvrtc-oldest: | $(ENVIRONMENT)
	-$(PYTHON) -m pip install --quiet --no-deps --target $@ 'nvidia-cuda-nvrtc-cu12==12.0.*'

test: test-c test-python

test-c: test-build
	cd $(BUILD) && ctest --output-on-failure --parallel $(WORKERS)

test-python: test-build $(BUILD)/nvrtc $(BUILD)/nvrtc-oldest
	CUDA_VISIBLE_DEVICES= $(CORES_SHARED) $(PYTHON) -m pytest -q -rsfE -n $(WORKERS) --dist worksteal \
		--timeout 600 $(PYTEST_ARGS)

test-cpu-long: test-build
	REGARD_TEST_SCALE=10 $(CORES_SHARED) $(PYTHON) -m pytest -q -rsfE -n $(WORKERS) tests/cpu $(PYTEST_ARGS)
	cd $(BUILD)/cpu/asan && mkdir -p corpus && ./fuzz -max_total_time=300 -max_len=400 -len_control=0 -verbosity=0 corpus

test-gpu:
	$(call build,$(call for_tests,$(GPU_PYTHON)))
	$(MAKE) gpu-suite
	$(if $(shell command -v compute-sanitizer),$(MAKE) memcheck,@echo 'memcheck SKIPPED: no compute-sanitizer on PATH')

.venv-vllm/ready: tests/vllm/requirements.txt
	python3 -m venv .venv-vllm
	.venv-vllm/bin/python -m pip install --quiet uv
	.venv-vllm/bin/uv pip install --quiet --python .venv-vllm/bin/python -r $<
	touch $@

# vLLM finds a plug-in by its package's metadata, so these tests use an installed wheel and not build/.
vllm-wheel: .venv-vllm/ready
	.venv-vllm/bin/uv pip install --quiet --python .venv-vllm/bin/python --reinstall-package regard \
		--config-setting build-dir=$(abspath $(BUILD))/vllm-wheel .

VLLM_TESTS = .venv-vllm/bin/python -m pytest -q -rsfE --tb short --timeout 900 --confcutdir tests/vllm tests/vllm

test-vllm: vllm-wheel test-build
	CUDA_VISIBLE_DEVICES= $(CORES_SHARED) $(VLLM_TESTS) -m 'not gpu' $(PYTEST_ARGS)

test-vllm-gpu: vllm-wheel
	$(VLLM_TESTS) -m gpu $(PYTEST_ARGS)

check-blackwell:
	$(call build,$(call for_tests,$(GPU_PYTHON)))
	$(GPU_PYTHON) -m tests.blackwell.check

# These two use build/ as it is, even if it was built on another machine.
gpu-suite:
	$(GPU_PYTHON) -m tests.engines.precompile $(ENGINES)
	HF_HUB_OFFLINE=1 $(CORES_SHARED) $(GPU_PYTHON) -m pytest -q -rsE -m gpu -n $(GPU_WORKERS) --dist worksteal --tb short \
		--max-worker-restart 4 --maxfail 20 $(PYTEST_ARGS)

memcheck:
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --kernel-name kns=regard_ --error-exitcode 1 \
		--padding 256 --report-api-errors no --print-limit 5 \
		$(GPU_PYTHON) -m pytest -q --tb short -m memcheck tests/engines/test_cases.py $(PYTEST_ARGS)

lint: lint-format lint-ruff lint-mypy lint-tidy

lint-format: $(ENVIRONMENT)
	@echo clang-format; $(CLANG_FORMAT) --dry-run --Werror $(C_FILES)
	$(PYTHON) -m ruff format --check .

lint-ruff: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .

lint-mypy: $(ENVIRONMENT)
	$(PYTHON) -m mypy

lint-tidy: test-build
	$(PYTHON) -m tests.lint.tidy

format: $(ENVIRONMENT)
	@echo clang-format; $(CLANG_FORMAT) -i $(C_FILES)
	$(PYTHON) -m ruff format .
	$(PYTHON) -m ruff check --fix .

clean:
	rm -rf $(BUILD)
