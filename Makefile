PYTHON ?= python3
# The oldest JAX is tested on the oldest Python, and the newest needs 3.12. The variable is for pyenv's shims.
PYTHON_OLDEST ?= PYENV_VERSION=3.11 python3.11
PYTHON_NEXT ?= PYENV_VERSION=3.12 python3.12
# JAX has CUDA wheels only for Linux.
NEXT_EXTRAS ?= $(shell test "$$(uname)" = Linux && echo dev,cuda || echo dev)
GPU_PYTHON ?= .venv/bin/python
PROMPT ?= Explain in two sentences why the sky is blue.

# Many tests compile the same programs, and start Python again, so both are cached. Each worker takes
# whole files, and the references' threads must not spin on another worker's core.
TEST_ENV := JAX_PLATFORMS=cpu JAX_COMPILATION_CACHE_DIR="$(CURDIR)/build/xla" \
	JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0.1 OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE=
# LLVM's optimiser takes a third of the time of compiling, so `test` goes without it.
QUICK_XLA := --xla_backend_optimization_level=0
PYTEST_OPTIONS := --numprocesses=auto --maxprocesses=4 --dist=loadfile
# The cheapest tests of each part, from reading a file to generating from it.
CORE_TESTS := tests/ir tests/text tests/engine tests/reference tests/ops/test_linear.py tests/ops/test_rows.py \
	tests/api/test_generate.py tests/api/test_bad_values.py tests/convert/test_builders.py \
	tests/convert/test_gguf_reader.py tests/convert/test_gguf_writer.py tests/quantise/test_mixes.py \
	tests/schema/test_patterns.py tests/schema/test_schemas.py tests/trace/test_planner.py \
	tests/evaluate/test_batch.py tests/serve/test_bodies.py tests/serve/test_dialects.py

BIN := .venv/bin
KERNELS := $(wildcard ops/native/*.cc ops/native/*.h) ops/native/CMakeLists.txt ops/cuda/launcher.cc \
	ops/grammar/automaton.h

.PHONY: run test test-optimised test-full test-slow test-oldest test-next test-gpu lint references clean

run: .venv/.installed
	$(BIN)/jaxir run "$$PROMPT"
export PROMPT

# ALL=1 runs every test that is not marked slow. Those against transformers download a few small models.
test: .venv/.dev $(if $(ALL),references)
	JAXIR_TEST_REFERENCES=$(ALL) XLA_FLAGS=$(QUICK_XLA) $(TEST_ENV) $(BIN)/pytest $(PYTEST_OPTIONS) \
		$(if $(ALL),,$(CORE_TESTS))

# A published model, compiled as it is for users.
test-optimised: .venv/.dev references
	JAXIR_TEST_REFERENCES=1 $(TEST_ENV) $(BIN)/pytest tests/test_real_models.py

# LLAMA_CPP=FOLDER, a checkout built in FOLDER/build, adds the comparisons with llama.cpp.
test-full: ALL := 1
test-full: QUICK_XLA :=
test-full: references test test-slow test-oldest test-next

test-slow: .venv/.dev references
	JAXIR_TEST_REFERENCES=1 $(TEST_ENV) $(BIN)/pytest $(PYTEST_OPTIONS) -m slow

test-oldest: .venv-oldest/.installed
	$(TEST_ENV) .venv-oldest/bin/pytest $(PYTEST_OPTIONS)

# Only this environment has CUDA's compilers, so the slow tests named for GPUs run here too.
test-next: .venv-next/.installed
	$(TEST_ENV) .venv-next/bin/pytest $(PYTEST_OPTIONS)
	$(TEST_ENV) .venv-next/bin/pytest $(PYTEST_OPTIONS) -m slow -k "gpu or cuda"

# GPU_PYTHON= names an interpreter that has jaxir already, with CUDA and the tests' packages.
test-gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),.venv/.cuda)
	@$(GPU_PYTHON) -c 'import jax, sys; jax.default_backend() == "gpu" or sys.exit("JAX finds no GPU")'
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(GPU_PYTHON) -m pytest --numprocesses=auto --maxprocesses=8 -m "" tests/cuda
	$(GPU_PYTHON) -m jaxir bench --synthetic --type Q4_K_M
	$(GPU_PYTHON) -m jaxir bench --synthetic --type Q4_K_M --backend cuda --batch 128
	$(GPU_PYTHON) -m jaxir bench --synthetic --type Q8_0 --backend cuda

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

references: .venv/.references

clean:
	rm -rf .venv .venv-oldest .venv-next build dist

.venv/.installed: pyproject.toml $(KERNELS)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

# Recent versions of pip resolve this many packages much faster, and the tests import few of their modules.
.venv/.dev: pyproject.toml $(KERNELS)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.2"
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@ .venv/.installed

.venv/.cuda: | .venv/.dev
	$(BIN)/pip install --quiet --no-compile --editable ".[dev,cuda]"
	touch $@

# pip takes torch's CPU build wherever one of its indexes offers it.
.venv/.references: Makefile | .venv/.dev
	$(BIN)/pip install --quiet --no-compile torch==2.13.0 "transformers>=5,<6" accelerate \
		rwkv rwkv-x==0.2.7 onnxruntime peft scikit-image sentence-transformers
	touch $@

.venv-oldest/.installed: pyproject.toml $(KERNELS)
	test -x .venv-oldest/bin/python || $(PYTHON_OLDEST) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet "pip>=25.2"
	.venv-oldest/bin/pip install --quiet --no-compile --editable ".[dev]" jax==0.10.0
	touch $@

.venv-next/.installed: pyproject.toml $(KERNELS)
	test -x .venv-next/bin/python || $(PYTHON_NEXT) -m venv .venv-next
	.venv-next/bin/pip install --quiet "pip>=25.2"
	.venv-next/bin/pip install --quiet --no-compile --upgrade --editable ".[$(NEXT_EXTRAS)]" "jax>=0.12" flax
	touch $@
