PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Without cached bytecode, every process compiles torch's and transformers' sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs install

demo: $(VENV)/.installed
	$(BIN)/python -m hpo.trainer.main_ppo --config-name quickstart

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed
	$(BIN)/python -m hpo.config.key_reference > docs/keys.md

install: $(VENV)/.installed-dev

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@ $(VENV)/.installed
