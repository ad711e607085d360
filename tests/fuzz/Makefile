TARGET ?= transport
SECONDS ?= 600
MEMORY_MB ?= 2048
ALLOCATION_MB ?= 256
PYTHON ?= python3

ROOT := $(abspath ../..)
WORK := $(ROOT)/build/fuzz
BIN := $(WORK)/venv/bin
# Only these are copied and compiled: what the targets import, and what that cimports.
PACKAGES := aionet rbcore training/*.py* training/sources/*.py training/sources/timesplit \
	$(addprefix training/sources/selfplay/,__init__.py* _board.p* _sgf)
SOURCES := $(shell cd $(ROOT) && find setup.py $(PACKAGES) -name '*.py' -o -name '*.pyi' -o -name '*.p[xy][dx]' -o -name '*.h')
RUNTIME = $(shell $(BIN)/python -c 'import atheris; print(atheris.path())')/asan_with_fuzzer.so

# With PYTHONMALLOC=malloc, AddressSanitizer sees the bounds of each Python object.
# The interpreter never frees everything, so leaks are left to the memory cap.
RUN = cd $(WORK) && LD_PRELOAD=$(RUNTIME) PYTHONMALLOC=malloc PYTHONPATH=$(WORK)/source:$(ROOT) \
	ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=64 OPENBLAS_NUM_THREADS=1 \
	$(BIN)/python -m tests.fuzz.run $(TARGET) \
	-rss_limit_mb=$(MEMORY_MB) -malloc_limit_mb=$(ALLOCATION_MB) -timeout=20

.PHONY: fuzz reproduce build

fuzz: build
	$(RUN) -max_total_time=$(SECONDS) -max_len=8192 -print_final_stats=1 \
		-artifact_prefix=$(WORK)/$(TARGET)- corpus/$(TARGET)

reproduce: build
	$(RUN) $(abspath $(INPUT))

build: $(WORK)/compiled

$(WORK)/installed: Makefile
	$(PYTHON) -m venv $(WORK)/venv
	$(BIN)/pip install --quiet -c $(ROOT)/constraints.txt atheris Cython numpy setuptools \
		anyio cffi lazy-loader ml_dtypes msgspec structlog zstandard
	touch $@

$(WORK)/compiled: $(WORK)/installed $(addprefix $(ROOT)/,$(SOURCES))
	mkdir -p $(WORK)/source
	@cd $(ROOT) && cp --parents --preserve=timestamps $(SOURCES) $(WORK)/source
	cd $(WORK)/source && AIONET_CHECKED=1 CC=clang LDSHARED='clang -shared' \
		CFLAGS='-fsanitize=fuzzer-no-link -fwrapv' $(BIN)/python setup.py --quiet build_ext --inplace
	touch $@
