PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: course test test-all lint compat bench notebooks lock

course: $(READY)  ## Run the lessons, e.g. make course ARGS="03 -p epochs 1"
	$(BIN)/nbhelpers run $(ARGS)

test: $(READY)  ## Unit tests, and each notebook once under nbval
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

test-all: $(READY)  ## The slow checks too
	$(BIN)/pytest -n 2 --dist worksteal -m "" $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

compat: $(READY)  ## Run the lessons on three stacks of versions
	$(BIN)/python scripts/compat.py $(ARGS)

bench: $(READY)  ## Race the training recipes, e.g. make bench ARGS="--json speed.json"
	$(BIN)/python -m benchmarks.training $(ARGS)

notebooks: $(READY)  ## Rebuild the notebooks from notebooks/src
	$(BIN)/python scripts/build_notebooks.py $(ARGS)

lock:  ## Needs uv
	uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-annotate \
		--custom-compile-command "make lock" --output-file requirements.txt pyproject.toml

$(READY): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info[:2] <= (3, 13) else \
		"This needs Python 3.11 to 3.13. Name one, as in: make course PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-deps -r requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps -e .
	touch $@
