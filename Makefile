PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PYTEST := $(BIN)/pytest -n 2 --dist worksteal

.PHONY: course basics lab site serve test test-lessons test-all lint compat bench notebooks compiler lock

course: $(READY)  ## Run the lessons, e.g. make course ARGS="03 -p epochs 1"
	$(BIN)/nbhelpers run $(ARGS)

# Importing and tracing use one core, so lessons run two at a time. An accelerator serves only one.
FIND_CHIP := from nbhelpers.machine import find_chip; print(find_chip() or "")
ACCELERATOR = $(shell $(BIN)/python -c '$(FIND_CHIP)')$(wildcard /dev/nvidiactl)
# ARGS may name a remote one.
JOBS = $(if $(ACCELERATOR)$(ARGS),1,2)
basics: $(READY)  ## Run lessons 0 to 6. With JOBS=1 their speeds are not disturbed
	$(BIN)/nbhelpers run 0 1 2 3 4 5 6 --jobs $(JOBS) $(ARGS)

# The first variable makes .venv's kernel win over a "python3" of the user's. The second has the
# manual's Markdown open rendered. The last three options keep JupyterLab offline.
lab: $(READY)  ## Open the lessons in JupyterLab
	JUPYTER_PREFER_ENV_PATH=1 JUPYTER_CONFIG_PATH="$(abspath docs/site/jupyter)" \
		PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter lab \
		--ServerApp.root_dir=. --LabApp.default_url=/lab/tree/notebooks/00_quickstart.ipynb \
		--LabApp.news_url=None --LabApp.extension_manager=readonly \
		--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate $(ARGS)

site: $(READY)  ## Build the lessons and the manual into site/
	$(BIN)/python -m scripts.build_site site
	@echo 'To read it, run "make serve".'

# A browser gives a page that is opened from disk no downloads, and no excerpts in a search.
serve: site  ## Build the site, and serve it to this machine alone, e.g. make serve PORT=8080
	$(BIN)/python -m http.server $(or $(PORT),8000) --bind 127.0.0.1 --directory site

test: $(READY)  ## Unit tests on both backends, and lessons 0 to 3 under nbval
	KERAS_BACKEND=tensorflow $(PYTEST) $(ARGS)
	KERAS_BACKEND=jax $(PYTEST) $(ARGS)

test-lessons: $(READY)  ## The other lessons, their recipes, an export, rehearsals and more models
	KERAS_BACKEND=tensorflow $(PYTEST) -m "later_lesson and not slow" $(ARGS)
	KERAS_BACKEND=jax $(PYTEST) -m "later_lesson and not slow" $(ARGS)

test-all: $(READY)  ## All of those, and the slow checks
	KERAS_BACKEND=tensorflow $(PYTEST) -m "" $(ARGS)
	KERAS_BACKEND=jax $(PYTEST) -m "" $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

compat: $(READY)  ## Run the lessons on five stacks of versions
	$(BIN)/python scripts/compat.py $(ARGS)

bench: $(READY)  ## Race the training recipes, e.g. make bench ARGS="--json speed.json"
	$(BIN)/python -m benchmarks.training $(ARGS)

notebooks: $(READY)  ## Redraw the diagrams, and rebuild the notebooks from notebooks/src
	$(BIN)/python scripts/draw_diagrams.py
	$(BIN)/python scripts/build_notebooks.py $(ARGS)

compiler: $(READY)  ## Install the TPU compiler, which gives preflight a second opinion
	$(BIN)/python -m pip install --quiet --no-deps -r requirements-compiler.txt

lock:  ## Needs uv
	uv pip compile --quiet --universal --python-version 3.11 --no-annotate \
		--extra dev --extra finetune --extra lab --extra site \
		--custom-compile-command "make lock" --output-file requirements.txt pyproject.toml

$(READY): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info[:2] <= (3, 13) else \
		"This needs Python 3.11 to 3.13. Name one, as in: make course PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-deps --no-compile -r requirements.txt
	@# pip would compile on one core. As with pip, a package's file that does not compile is skipped.
	-@$(BIN)/python -m compileall -qq -j 0 .venv/lib
	$(BIN)/python -m pip install --quiet --no-deps -e .
	@# KerasHub needs an older Keras. Only the set-up of its lessons looks in this folder.
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/keras-for-hub keras==3.15.1
	touch $@
