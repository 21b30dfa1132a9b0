PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
unexport PYTHONDONTWRITEBYTECODE
BIN := .venv/bin

.PHONY: setup demo bench test test-extended test-quick chaos simulate lint lock

setup: .venv/.ready

.venv/.ready: requirements.lock pyproject.toml tools/bootstrap.py
	$(PYTHON) tools/bootstrap.py
	@touch $@

demo: setup
	@sh tools/demo.sh

test: setup
	$(BIN)/pytest -q -n 3 --dist loadfile -m 'not extended and not slow'

test-extended: setup
	$(BIN)/pytest -q -n 3 --dist loadfile -m 'extended and not slow'

test-quick: setup
	$(BIN)/pytest -q -n 2 -m 'not e2e and not slow'

# Real local jobs under seeded faults. For one seed: python -m tests.chaos 1 SEED
chaos: setup
	$(BIN)/python -m tests.chaos

# make bench [CASES="loop growth"] [PEER=folder]. docs/performance.md has the method.
bench: setup
	@$(BIN)/python -m benchmarks $(CASES) $(if $(PEER),--peer '$(PEER)')

# The real watcher through 1,000 seeded histories, on a fake clock.
simulate: setup
	$(BIN)/python -m tests.simulation.histories 1000

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Universal pins that name no download host. Existing pins are kept where they still fit.
lock:
	uv pip compile -q --universal --python-version 3.12 --no-header --no-annotate \
		pyproject.toml --extra training --group dev -o requirements.lock
	uv pip compile -q --python-version 3.12 --python-platform x86_64-manylinux_2_28 --no-header --no-annotate \
		--generate-hashes --only-binary :all: --group cloud-watcher -c requirements.lock \
		-o launcher/cloud_watcher/requirements.lock
