PYTHON ?= python3
BIN := .venv/bin

# The CUDA extra that matches the installed driver; nothing on a machine without one.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\(1[23]\)\..*/,cuda\1/p')

.PHONY: demo test lint sanitize

demo: .venv/.demo
	$(BIN)/spanmem demo

test: .venv/.dev
	$(BIN)/pytest $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs a GPU, and compute-sanitizer from the CUDA toolkit.
sanitize: .venv/.dev
	for tool in memcheck racecheck synccheck; do \
		compute-sanitizer --tool $$tool --error-exitcode 1 $(BIN)/pytest -q -m "gpu and kernels" || exit; \
	done

.venv/.demo .venv/.dev: .venv/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[$*$(CUDA)]"
	touch $@
