# Every target sets up what it needs first. docs/development.md describes them.
VENV ?= .venv
BIN := $(VENV)/bin
export VENV
#: The tests on real Slurm mostly wait, so it takes several workers to keep a CPU busy.
WORKERS ?= 8
PYTEST := $(BIN)/pytest -m 'not slow' --dist loadfile --no-loadscope-reorder
SKIPPED := build/skipped-tests.txt

SHELL_SCRIPTS = $(shell grep -rlE '^\#! ?/(usr/)?bin/(env )?(ba)?sh' --exclude='*.py' --exclude='*.j2' \
	.ci epilog.d etc packaging prolog.d scripts gpu_kit/run)

.PHONY: demo setup lint bytecode test-unit test test-all test-matrix bench gpu-kit packages docs

demo: setup
	@PATH="$(abspath $(BIN)):$$PATH" scripts/demo

setup:
	@scripts/setup

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	luacheck --quiet etc
	shellcheck $(SHELL_SCRIPTS)

# Without this, each worker would compile the package, and under PYTHONDONTWRITEBYTECODE each command too.
bytecode: setup
	@$(BIN)/python -m compileall -q slurm_fraction gpu_kit tests/support

test-unit: bytecode
	$(PYTEST) --numprocesses auto tests/unit

test: lint bytecode
	$(PYTEST) --numprocesses $(WORKERS) --durations 15 --list-skipped=$(SKIPPED)

# With fewer workers it takes longer, but a slow machine is less likely to outlast one of the product's time limits.
test-all: WORKERS = 5
test-all: test
	scripts/test-current-slurm $(SKIPPED)

test-matrix: setup
	scripts/test-matrix

docs: setup
	$(BIN)/python scripts/describe_commands.py >docs/commands.md

gpu-kit: setup
	scripts/build-gpu-kit

packages:
	scripts/build-packages

bench: setup
	@status=0; for benchmark in benchmarks/[!_]*.py; do \
		printf '\n== %s\n' "$$benchmark"; PYTHONPATH=tests $(BIN)/python -u "$$benchmark" || status=1; \
	done; exit $$status
