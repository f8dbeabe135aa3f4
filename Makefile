PYTHON ?= python3
BIN := .venv/bin

# The CUDA extra that matches the installed driver; nothing on a machine without one.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\(1[23]\)\..*/,cuda\1/p')

# The tests start hundreds of processes, and each would compile what it imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lint docs pin sanitize
.PHONY: test test-all test-slow test-exhaustive test-wheel test-oldest-dask test-ucx

demo: .venv/.demo
	$(BIN)/spanmem demo

# Many tests wait for timeouts, so three run at once; but on a GPU some measure the whole card.
# Nothing uses OpenBLAS's threads, which spin when a process starts.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest $(if $(CUDA),,-n 3 --dist worksteal)

test: .venv/.dev
	$(PYTEST) -m "not slow" $(ARGS)

test-all: test test-slow test-wheel test-oldest-dask test-ucx

test-slow: .venv/.dev
	$(PYTEST) -m slow $(ARGS)

# These run one at a time, since most make a virtual environment or start a cluster.
EXHAUSTIVE := $(BIN)/pytest --exhaustive -m exhaustive --timeout 1800

test-exhaustive: .venv/.dev
	$(EXHAUSTIVE) $(ARGS)

test-wheel: .venv/.dev
	$(EXHAUSTIVE) tests/install -k "no_extra and wheel" $(ARGS)

# The slowest tests of Dask run only on its newest version.
NEWEST_DASK_ONLY := tensors or dask_cudas or mistakes or keeps_to_its_budget or each_dtype \
	or forkserver or cpu-2 or cpu-9 or transposed or restarts or pandas_options or a_model or tls \
	or test_addresses or divides_the_host or a_client_that_dies or seceded

# The version is the least that pyproject.toml allows. One cluster shows each way to end a worker.
test-oldest-dask: .venv/.dev
	version=$$(sed -n 's/.*"dask\[distributed\]>=\(.*\)".*/\1/p' pyproject.toml); \
	$(BIN)/pip install -q --upgrade --no-deps --target .venv/oldest dask==$$version distributed==$$version
	PYTHONPATH=$(CURDIR)/.venv/oldest SPANMEM_TEST_CLUSTERS=1 $(PYTEST) \
		tests/cluster tests/cli/test_workers.py tests/launch/test_on_dask.py \
		tests/dask/test_shuffle.py tests/dask/test_merge.py -k "not ($(NEWEST_DASK_ONLY))" $(ARGS)

# UCX runs without a GPU, but its packages pin Dask, so they are kept apart.
test-ucx: .venv/.dev
	$(BIN)/pip install -q --upgrade --no-deps --target .venv/ucx rapids-logger \
		$(addsuffix -cu13,distributed-ucxx ucxx libucxx libucx rmm librmm)
	PYTHONPATH=$(CURDIR)/.venv/ucx $(BIN)/pytest tests/comm/test_transports.py -k ucx $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs build --strict

pin: .venv/.dev
	$(BIN)/python -m tools.pin

# Snappy's two kernels race by design, as their comments say, and nvCOMP's are not ours.
RACY_KERNELS := decompress_snappy compress_fragments nvcomp

# Needs a GPU, and compute-sanitizer from the CUDA toolkit. With host backtraces, memory that
# Python has let go of stays in use. The CUDA bindings look for functions that a driver may lack.
sanitize: .venv/.dev
	for tool in memcheck racecheck synccheck; do \
		compute-sanitizer --tool $$tool --show-backtrace device --report-api-errors no --error-exitcode 1 \
			$$(test $$tool = racecheck && echo $(RACY_KERNELS:%=--kernel-name-exclude kns=%)) \
			$(BIN)/pytest -q -m "gpu and kernels" || exit; \
	done

.venv/.demo .venv/.dev: .venv/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[$*$(CUDA)]"
	touch $@
