PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Without cached bytecode, every process compiles torch's and transformers' sources again.
unexport PYTHONDONTWRITEBYTECODE

ENGINES := .venv-engines
ENGINE_SETUP := tests/engines/external/environment

PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup
ENGINE_PYTEST := OMP_NUM_THREADS=1 $(ENGINE_SETUP)/offline.sh $(ENGINES)/bin/python -m pytest tests/engines/external

.PHONY: demo test test-slow test-install test-engines test-engines-slow lint docs install install-engines wheels

demo: $(VENV)/.installed
	$(BIN)/python -m hpo.trainer.main_ppo --config-name quickstart

test: $(VENV)/.installed-dev
	$(PYTEST) -m 'not slow'

test-slow: $(VENV)/.installed-dev
	$(PYTEST) -m slow --ignore tests/engines/external

FROM ?= wheel
test-install:
	PYTHON=$(PYTHON) tests/install/check.sh $(FROM)

# An engine starts on one core, so each has a process of its own.
test-engines: $(ENGINES)/.installed
	$(ENGINE_PYTEST) -m 'not slow' -k vllm & first=$$!; \
	$(ENGINE_PYTEST) -m 'not slow' -k 'not vllm'; second=$$?; wait $$first && exit $$second

test-engines-slow: $(ENGINES)/.installed
	$(ENGINE_PYTEST) -m slow

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed
	$(BIN)/python -m hpo.config.key_reference > docs/configuration.md
	$(BIN)/python -m hpo.families.feature_table > docs/model-features.md

# What benchmarks/offline.sh installs on a machine with no network that has torch, transformers and what usually comes
# with them. Dependencies are not followed, so nothing here can replace that machine's torch, transformers or numpy.
TARGET_PYTHON ?= 3.12
TARGET_PLATFORM ?= manylinux_2_28_x86_64
WHEELS := cloudpickle hydra-core omegaconf pillow psutil pyvers tensordict
# This one is published only as source. It is pure Python, so a wheel built here serves any target.
BUILT_WHEELS := antlr4-python3-runtime
wheels:
	rm -rf wheels
	$(PYTHON) -m pip wheel --quiet --no-deps -c constraints.txt --wheel-dir wheels $(BUILT_WHEELS)
	$(PYTHON) -m pip download --quiet --no-deps -c constraints.txt --dest wheels --only-binary :all: \
		--python-version $(TARGET_PYTHON) --platform $(TARGET_PLATFORM) $(WHEELS)

install: $(VENV)/.installed-dev

install-engines: $(ENGINES)/.installed

$(ENGINES)/.built: $(wildcard $(ENGINE_SETUP)/*.*)
	PYTHON=$(PYTHON) $(ENGINE_SETUP)/setup.sh $(ENGINES)
	touch $@

$(ENGINES)/.installed: $(ENGINES)/.built pyproject.toml
	$(ENGINES)/bin/python -m pip install --quiet -e '.[cluster,medea,tensorboard]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@ $(VENV)/.installed
