PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODELS ?= models
TREE := build/tree

.PHONY: lint

# mypy and the import rules read the packages where the wheel puts them.
lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p $(TREE)/seqserve
	find $(TREE) -xtype l -delete
	cp -Rsn $(CURDIR)/src/seqserve $(TREE)/ && cp -Rsn $(CURDIR)/service $(CURDIR)/model_export $(TREE)/seqserve/
	MYPYPATH=$(TREE) $(BIN)/mypy -p seqserve -p load_tests
