# Every target makes the environment that it needs. `make PYTHON=python3.12 ...` picks the Python.
PYTHON ?= python3
BIN := .venv/bin
CSRC := $(shell find csrc -name '*.cpp' -o -name '*.h')
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(CSRC)

.PHONY: setup demo test lint bench bench-speed test-megatron-0.21

setup: .venv/.installed

demo: setup
	$(BIN)/dynemb train

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CSRC) $(wildcard tests/*/*.cu)

# `make bench-speed ARGS="--only seq pool"` runs some of the contests; `ARGS=--help` lists them.
bench-speed: .venv-bench/.installed
	.venv-bench/bin/python -m tools.bench.speed $(ARGS)

bench: bench-speed
	.venv-bench/bin/python -m tools.bench.memory
	.venv-bench/bin/python -m tools.bench.traffic

test-megatron-0.21: .venv-megatron-0.21/.installed
	.venv-megatron-0.21/bin/python -m pytest tests/mcore

# torch goes first and pinned, so that no other package picks its build.
.venv/.installed: $(BUILD_INPUTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e '.[recipes,dev]'
	touch $@

.venv-bench/.installed: $(BUILD_INPUTS)
	test -x .venv-bench/bin/pip || $(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install -q -c constraints.txt torch
	.venv-bench/bin/pip install -q -c constraints.txt -e . matplotlib \
		click iopath pyre-extensions tensordict torchmetrics==1.0.3 tqdm
	.venv-bench/bin/pip install -q --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0
	touch $@

# megatron-core 0.21 needs Python 3.12. conda-forge has it, with a small CPU build of torch.
.venv-megatron-0.21/.installed: $(BUILD_INPUTS) requirements-megatron-0.21.txt
	test -x .venv-megatron-0.21/bin/pip || micromamba create -q -y -p $(CURDIR)/.venv-megatron-0.21 \
		-c conda-forge python=3.12 pytorch-cpu=2.13 numpy pip psutil packaging pytest pytest-timeout hypothesis
	.venv-megatron-0.21/bin/pip install -q --no-deps -r requirements-megatron-0.21.txt -e .
	touch $@
