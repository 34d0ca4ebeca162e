PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python

.PHONY: demo test lint bench constraints

demo: $(VENV)/installed-all
	$(BIN)/lendstream demo $(ARGS)

test: lint
	scripts/with-test-tools.sh $(VENV) $(BIN)/pytest --numprocesses 3 --dist loadfile $(ARGS)

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-bench $(VENV)/quix
	$(BIN)/python -m benchmarks.stream $(ARGS)

# Pins the newest versions that pyproject.toml allows, for every supported Python.
constraints: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --all-extras --no-header --no-annotate \
		pyproject.toml --output-file constraints.txt

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/installed-%: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --constraint constraints.txt --editable ".[$*]"
	touch $@

# Apart from the rest, since it pins older versions of some of our libraries.
$(VENV)/quix: | $(BIN)/uv
	$(INSTALL) --target $@ quixstreams==3.28.1
