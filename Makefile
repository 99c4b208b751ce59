# Each target sets up what it needs in a virtual environment. PYTHON is Python 3.11, 3.12 or 3.13.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
PLUGIN := $(VENV)/cuda-compiler
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadfile
# These tests are about what the compiler does to our arithmetic, so they get it as users have it.
ARITHMETIC := tests/quant tests/layers
# So do those that run real models. The longest come first, so that both workers end together.
REAL_SIZE := tests/test_install.py tests/targets/test_clients.py tests/test_released_models.py tests/test_examples.py \
	tests/test_h100.py tests/targets/test_openvino_pipeline.py tests/targets/dmx/test_dmx_vendor.py \
	tests/targets/coreml/test_hybrid_reference.py tests/targets/coreml/test_conformer_reference.py \
	tests/targets/test_openvino.py tests/targets/onnx/test_aria_example.py tests/train/test_language.py \
	tests/models $(ARITHMETIC)

# The vendors' telemetry stays off.
export CI := true
export NNCF_CI := 1
export ORT_DISABLE_TELEMETRY := 1
# Without its bytecode, each of the tests' many processes would compile JAX's sources again.
unexport PYTHONDONTWRITEBYTECODE
# Large arrays come and go all the time, and cost far fewer page faults in huge pages.
test test-slow test-thorough: export GLIBC_TUNABLES := glibc.malloc.hugetlb=1

.PHONY: demo test test-slow test-thorough lint docs reference constraints compile-gpu accelerator-check

demo: $(VENV)/.demo
	$(BIN)/samebits demo

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARITHMETIC)
	$(PYTEST) -m "not slow" $(addprefix --ignore=,$(ARITHMETIC)) --quick-compile

test-slow: CHOSEN := slow and not thorough
test-thorough: CHOSEN := thorough
test-slow test-thorough: $(VENV)/.dev $(PLUGIN)
	$(PYTEST) -m "$(CHOSEN)" --no-loadscope-reorder --durations 15 $(REAL_SIZE)
	$(PYTEST) -m "$(CHOSEN)" --durations 15 $(addprefix --ignore=,$(REAL_SIZE)) --quick-compile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The build fails on a broken link.
docs: $(VENV)/.dev
	rm -rf build/manual && mkdir -p build/manual/tests
	cp -R *.md docs examples benchmarks build/manual && cp tests/interface.txt build/manual/tests
	$(BIN)/mkdocs build

reference: $(VENV)/.dev
	$(BIN)/python -m scripts.write_reference

# The newest versions that pyproject.toml allows, for every Python and system. Run .ci/run afterwards.
constraints: $(VENV)/.dev
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 --upgrade --quiet \
		--no-annotate --custom-compile-command 'make constraints' --output-file constraints.txt

compile-gpu: $(PLUGIN)
	$(BIN)/python -m benchmarks.compile_gpu $(ARGS)

# On a TPU, add ACCELERATOR=tpu. JAX_PLATFORMS makes it fail where it would fall back on the CPU.
ACCELERATOR ?= cuda
COMMA := ,
accelerator-check: export JAX_PLATFORMS := $(ACCELERATOR)$(if $(filter cpu,$(ACCELERATOR)),,$(COMMA)cpu)
accelerator-check: export XLA_PYTHON_CLIENT_PREALLOCATE := false
accelerator-check: $(VENV)/.dev
	$(if $(filter cpu,$(ACCELERATOR)),,$(BIN)/python -m pip install --quiet --editable '.[$(ACCELERATOR)]')
	$(if $(filter cuda,$(ACCELERATOR)),$(BIN)/python -m pip install --quiet flash-linear-attention)
	$(BIN)/python -c 'import jax; print(jax.devices())'
	JAX_DEFAULT_MATMUL_PRECISION=highest $(BIN)/python -m pytest -q -m "not slow" $(ARITHMETIC) tests/train/test_step.py
	$(BIN)/python -m benchmarks.train_step $(if $(filter cpu,$(ACCELERATOR)),,--full-size --dtype bfloat16 --modes compiled)

# XLA's CUDA compiler, which needs no card. It lies apart, since JAX would look for one whenever it starts.
$(PLUGIN): constraints.txt | $(VENV)/.dev
	rm -rf $@ $@.new
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && $(INSTALL) --target $@.new \
		jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version nvidia-cuda-nvcc
	mv $@.new $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[openvino]'
	touch $@

# PyTorch is an oracle for the tests. It goes in first, so that nothing else chooses its version.
$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable '.[dev]'
	touch $@
