PYTHON ?= python3
BIN := .venv/bin
CYTHON_SOURCES := $(shell find aionet rbcore training -name '*.pyx' -o -name '*.pxd')

.PHONY: build demo test test-checked test-installs test-released lint bench interop

build: .venv/compiled

demo: build
	$(BIN)/aionet train cartpole

test: build
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# The buffers' tests, on a copy that is compiled with bounds checks and AddressSanitizer.
CHECKED_TESTS ?= tests/rbcore --ignore tests/rbcore/service
test-checked: .venv/installed
	mkdir -p build/checked
	tar -c --exclude '*.so' --exclude __pycache__ aionet rbcore training tests \
		setup.py pyproject.toml README.md LICENSE | tar -x -C build/checked
	cd build/checked && AIONET_CHECKED=1 $(CURDIR)/$(BIN)/python setup.py --quiet build_ext --inplace
	cd build/checked && PYTHONPATH=. PYTHONMALLOC=malloc \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
		$(CURDIR)/$(BIN)/pytest --capture=sys $(CHECKED_TESTS)

# The sdist, a wheel and a git URL of the last commit, each in a clean environment.
test-installs: build
	$(BIN)/python -m tests.installs

# The working tree against the released code. tests/released/README.md explains it.
test-released: build
	$(BIN)/python -m tools.releases
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 tests/released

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
