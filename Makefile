PYTHON ?= python3
BIN := .venv/bin
CYTHON_SOURCES := $(shell find aionet rbcore training -name '*.pyx' -o -name '*.pxd' -o -name '*.h')

.PHONY: build demo test lint bench interop

build: .venv/compiled

demo: build
	$(BIN)/aionet train cartpole

test: build
	$(BIN)/pytest

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: build
	$(MAKE) -C bench peers
	$(BIN)/python -m bench $(CASE)

interop: build
	$(MAKE) -C bench peers
	$(BIN)/python -m tests.interop.dgl_exchange

.venv/installed: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt setuptools wheel Cython numpy
	$(BIN)/pip install --quiet -c constraints.txt --no-build-isolation -e '.[dev]'
	touch $@ .venv/compiled

.venv/compiled: .venv/installed setup.py $(CYTHON_SOURCES)
	@# A first install has just compiled everything.
	$(if $(filter-out .venv/installed,$?),$(if $(filter .venv/installed,$?),,$(BIN)/python setup.py --quiet build_ext --inplace))
	touch $@
