# Every target but gpu-check makes the virtual environment that it needs.
VENV ?= .venv
BIN := $(VENV)/bin
EXISTING_PYTHON := $(or $(PYTHON),$(wildcard $(BIN)/python),python3)
PYTHON ?= python3
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: train test lint docs benchmark gpu-check

train: $(VENV)/.train
	$(BIN)/jaggraph-train $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build $(ARGS)

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

# It installs nothing. It runs on PYTHON if that is given, else on the virtual environment if there is one.
gpu-check:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(EXISTING_PYTHON) -m tests.gpu_check $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.train: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[hydra]'
	touch $@

$(VENV)/.docs: constraints.txt | $(BIN)/pip
	$(INSTALL) mkdocs-material
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.train $(VENV)/.docs
