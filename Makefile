PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check

# Packages are installed uncompiled. Unable to keep its bytecode, every process would start seconds later.
unexport PYTHONDONTWRITEBYTECODE

# A folder that holds the upstream projects' own CRDs, in crds/ and crds-rollout/.
UPSTREAM ?= ../shared/upstream

# Idle workers take tests from busy ones, so no worker is left alone with the last long file.
PARALLEL := -n auto --dist worksteal
APART := browser or install or nodes or record or soak

.PHONY: test test-quick test-slow test-upstream-crds test-ui test-install test-nodes test-postgres lint docs demo soak bench histories

test: lint
	$(BIN)/pytest $(PARALLEL) $(TEST_FLAGS)

test-quick: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal --no-server -m 'not (server or slow or upstream or $(APART))' \
		--ignore=tests/cli --ignore=tests/release $(TEST_FLAGS)

test-slow: .venv/installed-dev
	$(BIN)/pytest $(PARALLEL) -m 'slow and not ($(APART))' $(TEST_FLAGS)

test-upstream-crds: .venv/installed-dev
	$(BIN)/pytest $(PARALLEL) --upstream-crds=$(UPSTREAM)/crds --upstream-crds=$(UPSTREAM)/crds-rollout \
		-m 'upstream or (server and not ($(APART)))' -k 'not (rollout and slow) or test_scenarios_objects' \
		tests/controllers tests/local/test_crds.py $(TEST_FLAGS)

# Apart from `test`, because it needs Chromium.
test-ui: .venv/installed-dev
	$(BIN)/pytest -m browser tests/ui

test-install: .venv/installed-dev
	$(BIN)/pytest -m install $(TEST_FLAGS)

# Boots two emulated machines, which all the tests share, so it has one worker.
test-nodes: .venv/installed-dev
	$(BIN)/pytest -m nodes -v --durations=0 --durations-min=10 tests/nodes $(TEST_FLAGS)

# The example has its own pytest.ini, and downloads PostgreSQL on first use.
test-postgres: .venv/installed-dev
	cd examples/postgres && $(CURDIR)/$(BIN)/pytest $(TEST_FLAGS)

histories: .venv/installed-dev
	$(BIN)/pytest -m record tests/release

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

demo: .venv/installed-demo
	$(BIN)/longwatch demo $(DEMO_FLAGS)

soak: .venv/installed-dev
	$(BIN)/pytest -m soak $(TEST_FLAGS)

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks $(BENCH_FLAGS)

# An environment made by another tool is kept, and only given pip. Python compiles what it imports,
# so --no-compile saves the time that would go on the rest.
define install
	@test -x $(BIN)/python || $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Longwatch needs Python 3.11 or later. Name one: make PYTHON=python3.13")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@$(PIP) --version >/dev/null 2>&1 || $(BIN)/python -m ensurepip
	$(PIP) install --quiet --no-compile $(1)
endef

.venv/installed-demo: pyproject.toml requirements-dev.txt
	$(call install,--constraint requirements-dev.txt --editable '.[local]')
	@touch $@

.venv/installed-dev: pyproject.toml requirements-dev.txt
	$(call install,--requirement requirements-dev.txt --editable .)
	@touch $@ .venv/installed-demo
