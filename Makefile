PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt
# A copy of DLR-RM/rl-trained-agents, for the benchmarks that need published agents.
AGENTS ?= $(wildcard ../shared/agents)

.PHONY: demo test bench figures

demo: .venv/installed
	$(BIN)/varkit demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks $(NAMES) $(if $(AGENTS),--agents "$(AGENTS)")

figures: .venv/installed
	$(BIN)/python -m analyses draw

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e '.[dev]'
	touch $@ .venv/installed
