PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: demo test test-peer test-slow test-oldest test-newest docs hooks benchmark traffic gpu lock

demo: $(READY)
	$(BIN)/jaxacts compare --data digits --width 0.25 --epochs 15 --activations relu,brelu,mrelu \
		--frozen-control --seeds 5 --out runs/demo

test: docs
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder

docs: $(READY)
	$(BIN)/mkdocs build --strict

hooks: $(READY)
	$(BIN)/pre-commit install

# Against PyTorch and ONNX, which this installs. jax2onnx's own requirements have no Python 3.15 build.
test-peer: $(READY)
	$(BIN)/pip install --quiet torch onnx onnx-ir einops
	$(BIN)/pip install --quiet --no-deps jax2onnx
	$(BIN)/pytest -m peer

# Installs from a wheel and a git URL, and runs the longest training tests and examples.
test-slow: $(READY)
	$(BIN)/pytest -m slow

# These ignore the lock file. The oldest JAX is the lower bound in pyproject.toml.
test-oldest: PINS = $(shell sed -En 's/^ *"(jax|jaxlib)>=(.*)",/\1==\2/p' pyproject.toml)
test-oldest test-newest: $(READY)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-$@
	$(BIN)/uv pip install --quiet --python .venv-$@/bin/python -e ".[train]" --group dev $(PINS)
	.venv-$@/bin/pytest -n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder

benchmark: $(READY)
	$(BIN)/python -m benchmarks.speed --write
	$(BIN)/python -m benchmarks.speed --write --no-reuse-memory --parts operation \
		--cases default "per channel" forward

# Compiles for an H100, and needs no GPU. Installs JAX's CUDA build in a separate environment.
traffic: $(READY)
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-cuda
	$(BIN)/uv pip install --quiet --python .venv-cuda/bin/python -r requirements.lock "jax[cuda13]"
	.venv-cuda/bin/python -m benchmarks.traffic --write

# Installs nothing, and runs on Python 3.12 or newer. PYTHON must have JAX's CUDA build, PyTorch, the
# packages that pyproject.toml lists for the train extra, flatbuffers, hypothesis, psutil and pytest-xdist.
gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
gpu: export TORCHINDUCTOR_COMPILE_THREADS = 1
gpu:
	$(PYTHON) -c "import sys, jax; sys.exit(0 if jax.default_backend() == 'gpu' else 'JAX finds no GPU.')"
	$(PYTHON) -m pytest -n auto --maxprocesses 14 tests/activations tests/piecewise tests/test_contract.py
	$(PYTHON) -m benchmarks.speed --rounds 5 --workers 10 --write --parts workloads pytorch epochs

lock: $(READY)
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.15 --no-header --no-annotate \
		--extra train --group dev pyproject.toml -o requirements.lock

$(READY): pyproject.toml requirements.lock
	$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 15) and 'Set PYTHON to Python 3.15 or newer.')"
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -r requirements.lock -e .
	touch $@
