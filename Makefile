PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
LOCAL := $(BIN)/python tools/local_ray.py
# uv installs in seconds what takes pip minutes, but does not read pip's settings.
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode \
	$(addprefix --find-links ,$(PIP_FIND_LINKS)) $(addprefix --default-index ,$(PIP_INDEX_URL))

.PHONY: demo test lint format

demo: $(VENV)/.package
	$(LOCAL) $(BIN)/rllib-llm train quickstart

test: $(VENV)/.dev
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

$(VENV)/.package: setup.cfg constraints.txt | $(BIN)/uv
	$(INSTALL) --python $(VENV) --constraint constraints.txt --editable .
	@touch $@

$(VENV)/.dev: setup.cfg constraints.txt | $(BIN)/uv
	$(INSTALL) --python $(VENV) --constraint constraints.txt --editable '.[dev,reasoning-gym,textarena]'
	@touch $@ $(VENV)/.package
