PYTHON ?= python3
# The versions that ONNX Runtime and torch both have wheels for.
PYTHON_VERSIONS := 3.11 3.12 3.13 3.14
VENV ?= .venv
MODELS ?= models
# The release that the project is tested with.
TORCH_VERSION ?= 2.13.0
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
# On Linux, PyPI's torch brings about 3 GB of CUDA. Only `make gpu` takes that build.
TORCH_BUILD ?= $(if $(filter Linux,$(shell uname -s)),cpu,pypi)

BIN := $(VENV)/bin
TREE := build/tree
KERNELS := $(shell find kernels -name '*.cpp' -o -name '*.h')

.PHONY: serve test lint setup dev gpu check-python

# `demo` makes only the starter models that are missing, so a failed download is tried again.
# The large ones are made beside the running service, which picks each one up when it is ready.
serve: setup
	$(BIN)/seqserve demo --out $(MODELS) --no-pretrained
	$(BIN)/seqserve demo --out $(MODELS) & demo=$$!; \
	$(BIN)/seqserve serve $(MODELS) & service=$$!; \
	trap 'kill $$demo $$service 2>/dev/null; wait' EXIT INT TERM; wait $$service

# A worker for each core, on one thread.
test: dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist loadfile $(PYTEST_FLAGS)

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
# `===` does not match a build such as +cpu, and so replaces it.
gpu: TORCH_BUILD = pypi
gpu: setup
	$(BIN)/pip uninstall --yes onnxruntime onnxruntime-gpu
	$(BIN)/pip install 'torch===$(TORCH_VERSION)' --group gpu
	$(BIN)/seqserve info

# Checks the Python of the virtual environment, or else the one that would make it.
check-python:
	@python=$(PYTHON); fix="Run make with PYTHON set to one, as in PYTHON=python3.13."; \
	if test -e $(VENV)/pyvenv.cfg; then python=$(BIN)/python; fix="Delete $(VENV). $$fix"; fi; \
	version=$$($$python -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null); \
	case " $(PYTHON_VERSIONS) " in *" $$version "*) ;; *) \
		echo "$$python is $${version:+Python }$${version:-missing}." \
			"These versions work: $(PYTHON_VERSIONS). $$fix" >&2; exit 1;; \
	esac

$(BIN)/pip: | check-python
	$(PYTHON) -m venv $(VENV)

# A torch that is there stays. Otherwise pip's own sources are asked first: a mirror may have it.
$(VENV)/.torch: | $(BIN)/pip
	@echo "Installing torch $(TORCH_VERSION) ($(TORCH_BUILD) build)"
	@test $(TORCH_BUILD) = pypi \
		|| $(BIN)/pip show --quiet torch 2>/dev/null \
		|| $(BIN)/pip install --no-deps 'torch==$(TORCH_VERSION)+cpu' 2>/dev/null \
		|| $(BIN)/pip install --no-deps 'torch==$(TORCH_VERSION)+cpu' --index-url $(TORCH_INDEX) \
		|| { echo "The CPU build of torch did not install. Set TORCH_INDEX to a mirror of" \
			"$(TORCH_INDEX), or TORCH_BUILD=pypi to take the 3 GB CUDA build." >&2; exit 1; }
	touch $@

$(VENV)/.installed: pyproject.toml CMakeLists.txt $(KERNELS) | $(VENV)/.torch
	$(BIN)/pip install --quiet --upgrade 'pip>=25.1'
	$(BIN)/pip install 'torch==$(TORCH_VERSION)' --editable '.[train]'
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/pip install --group test --group lint
	touch $@
