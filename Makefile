PYTHON ?= python3
BIN := .venv/bin
INSTALL := AIONET_COMPILE=0 $(BIN)/pip install --quiet --no-compile -c constraints.txt
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
CYTHON_SOURCES := $(sort $(shell find aionet rbcore training -name '*.pyx' -o -name '*.pxd'))

.PHONY: build dev wheel demo test test-long test-sockets test-checked test-installs test-released docs lint bench bench-released interop

# pip does not byte-compile, so Python must be free to keep the bytecode of what it imports.
build dev demo test test-long test-released: export PYTHONDONTWRITEBYTECODE =

# pip installs while the compiler runs. `dev` adds what the tests, linters and benchmarks need.
build:
	@$(MAKE) --no-print-directory --jobs 2 .venv/installed .venv/compiled

dev:
	@$(MAKE) --no-print-directory --jobs 2 .venv/dev-tools .venv/compiled

# Leaves the sdist, and a manylinux wheel built from it for this Python, in dist/.
# LDSHARED keeps the paths of this Python out of the modules. They link only to the C library,
# so auditwheel has nothing to patch.
wheel: .venv/build-tools
	$(INSTALL) build auditwheel
	rm -rf build/wheel
	LDSHARED="$(CC) -shared" $(BIN)/python -m build --no-isolation --outdir build/wheel
	$(BIN)/auditwheel repair --patcher none --strip --wheel-dir dist build/wheel/*.whl
	mv build/wheel/*.tar.gz dist

demo: build
	$(BIN)/aionet train cartpole

test: dev
	$(PYTEST) -m 'not long'

# The tests that are too slow for every change, and the soaks at their full length.
test-long: dev
	$(PYTEST) -m long
	for soak in ledger rollouts shards; do $(BIN)/python -m tests.soak.$$soak || exit; done

# Peers on one host share memory, so `make test` sends few large arrays through a socket.
test-sockets: dev
	$(PYTEST) --no-shared-memory tests/aionet tests/rbcore/service

# The buffers' tests, on a copy that is compiled with bounds checks and AddressSanitizer.
CHECKED_TESTS ?= tests/rbcore --ignore tests/rbcore/service
test-checked: .venv/dev-tools
	mkdir -p build/checked
	cd build/checked && rm -rf aionet rbcore training tests
	tar -c --exclude '*.so' --exclude __pycache__ aionet rbcore training tests \
		setup.py pyproject.toml README.md LICENSE | tar -x -C build/checked
	cd build/checked && AIONET_CHECKED=1 $(CURDIR)/$(BIN)/python setup.py --quiet build_ext --inplace
	cd build/checked && PYTHONPATH=. PYTHONMALLOC=malloc \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
		$(CURDIR)/$(BIN)/pytest --capture=sys $(CHECKED_TESTS)

# The wheel, the sdist and a git URL of the last commit, each in a clean environment.
test-installs: dev
	$(BIN)/python -m tests.installs

# The working tree against the released code. tests/released/README.md explains it.
test-released: dev
	$(BIN)/python -m tools.releases
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 tests/released

# The manual, in build/docs.
docs: .venv/docs-tools .venv/compiled
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tools.doors

bench: dev
	$(MAKE) -C bench peers
	$(BIN)/python -m bench $(CASE); peers=$$?; $(BIN)/python -m bench --released $(CASE) && exit $$peers

bench-released: dev
	$(BIN)/python -m bench --released $(CASE)

interop: dev
	$(MAKE) -C bench peers
	$(BIN)/python -m tests.interop.dgl_exchange

.venv/build-tools: constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(INSTALL) setuptools Cython numpy
	touch $@

# Using torch once byte-compiles the parts that training needs, while the C compiler is still busy.
.venv/installed: .venv/build-tools pyproject.toml
	$(INSTALL) --no-build-isolation -e .
	$(BIN)/python -c 'import gymnasium, torch; torch.optim.SGD([torch.zeros(1)])'
	touch $@

# Tests turn warnings into errors, those of byte-compiling too, so here it is all done beforehand.
# A few files are meant for other Pythons, and do not compile.
.venv/dev-tools: .venv/installed
	$(INSTALL) --no-build-isolation -e '.[dev]'
	$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true
	touch $@

.venv/docs-tools: .venv/installed
	$(INSTALL) --no-build-isolation -e '.[docs]'
	touch $@

# This file lists the sources, because no timestamp shows that one has been removed.
.venv/compiled: .venv/build-tools setup.py $(CYTHON_SOURCES)
	$(BIN)/python setup.py --quiet build_ext --inplace
	@echo $(CYTHON_SOURCES) > $@
ifneq ($(shell cat .venv/compiled 2>/dev/null),$(CYTHON_SOURCES))
.PHONY: .venv/compiled
endif
