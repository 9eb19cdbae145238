PYTHON ?= python3
BIN := .venv/bin
# A test waits for its cluster about half of the time, so two cores keep four workers busy.
WORKERS ?= 4
# tests/conftest.py groups and orders the tests.
PYTEST := $(BIN)/pytest -n $(WORKERS) --dist loadgroup --no-loadscope-reorder

.PHONY: setup bytecode demo test test-rest test-all test-lab test-vm lint bench docs

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"mlrack needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/mlrack sandbox up
	$(BIN)/mlrack deploy inventory/sandbox.py -y
	@printf '\n=== Once more. Nothing should change. ===\n\n'
	$(BIN)/mlrack deploy inventory/sandbox.py -y
	@printf '%s\n' '' \
		'The sandbox is a real control plane with simulated nodes. It runs no container.' '' \
		'Look around:  . .venv/bin/activate && eval "$$(mlrack sandbox env)"' \
		'              kubectl get pods -A' \
		'Cause drift:  kubectl -n kueue-system scale deploy kueue-controller-manager --replicas 0' \
		'              mlrack plan inventory/sandbox.py' \
		'Stop it:      mlrack sandbox down'

# The tests start hundreds of commands. Under PYTHONDONTWRITEBYTECODE each would compile anew.
bytecode: setup
	$(BIN)/python -m compileall -q mlrack tasks

test: bytecode
	$(PYTEST) -m 'quick and not slow'

# What CI runs after `make test`.
test-rest: bytecode
	$(PYTEST) -m 'not quick and not slow'

# The lab's tests are left out, since several sets of hosts at once would starve each other.
test-all: bytecode
	$(PYTEST) -m '' tests/unit tests/cluster tests/hosts tests/node

# Needs root, mmdebstrap and cgroup v1: see docs/cluster.md.
test-lab: bytecode
	$(BIN)/pytest -m '' tests/lab

# Needs QEMU, and root for its first run: see docs/architecture.md.
test-vm: bytecode
	$(BIN)/pytest tests/vm

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# For one part: make bench BENCH=rerun
bench: bytecode
	$(BIN)/python -m benchmarks $(BENCH)

docs: setup
	$(BIN)/python -m mlrack.deploy.settings_page > docs/settings.md
