PYTHON ?= python3
VENV ?= .venv
MODELS ?= models
# The release that the project is tested with. For a small CPU-only build, add
# PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu to the environment.
TORCH ?= torch==2.13.0

BIN := $(VENV)/bin
TREE := build/tree
KERNELS := $(shell find kernels -name '*.cpp' -o -name '*.h')

.PHONY: serve test lint setup dev gpu

serve: setup $(MODELS)/seasonal
	$(BIN)/seqserve serve $(MODELS)

test: dev
	$(BIN)/pytest $(PYTEST_FLAGS)

# mypy and the import rules read the packages where the wheel puts them.
# `python -S` leaves out the editable install's import hook, which would hide that tree.
lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)
	rm -rf $(TREE) && mkdir -p $(TREE)
	cp -R src/seqserve $(TREE)/ && cp -R service model_export $(TREE)/seqserve/
	MYPYPATH=$(TREE) $(BIN)/mypy -p seqserve -p load_tests
	PYTHONPATH=$(TREE):$$(echo $(VENV)/lib/*/site-packages) $(BIN)/python -S $(BIN)/lint-imports --no-cache

setup: $(VENV)/.installed
dev: $(VENV)/.dev

# The two ONNX Runtime packages overwrite each other's files, so both go before one comes.
gpu: setup
	$(BIN)/pip uninstall --yes onnxruntime onnxruntime-gpu
	$(BIN)/pip install --group gpu
	$(BIN)/seqserve info

$(VENV)/.installed: pyproject.toml CMakeLists.txt $(KERNELS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade 'pip>=25.1'
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[train]'
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --group test --group lint
	touch $@

$(MODELS)/seasonal: | setup
	$(BIN)/seqserve demo --out $(MODELS)
