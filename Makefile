PYTHON ?= python3
VENV ?= .venv
PINS = -c requirements/constraints.txt
READY = $(VENV)/.ready
# Engines probe the network by default, so they run where there is only loopback.
ISOLATED = $(VENV)/bin/python scripts/loopback_only.py
# Several test processes, each in a namespace of its own, because some engines use fixed ports.
JOBS ?= 2
PYTEST = $(VENV)/bin/python -m pytest --dist loadfile --tx "$(JOBS)*popen//python=$(abspath $(ISOLATED) $(VENV)/bin/python)"

# Tests and benchmarks start thousands of interpreters, each of which would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

DEMO_SCHEME = $(or $(firstword $(subst :, ,$(FARCALL_BACKEND))),local)
DEMO_EXTRA = $(patsubst hq,hyperqueue,$(filter dask ray hq dispy,$(DEMO_SCHEME)))
DEMO_READY = .venv-demo/.ready-$(DEMO_SCHEME)

.PHONY: demo test test-slow test-root test-large lint bench soak

demo: $(DEMO_READY)
	.venv-demo/bin/python examples/matern.py

test: $(READY)
	$(PYTEST) -m "not slow and not root and not large" $(ARGS)

test-slow: $(READY)
	$(PYTEST) -m "slow and not root and not large" $(ARGS)

# These mostly wait for time-outs.
test-root: JOBS = 3
test-root: $(READY)
	$(PYTEST) -m "root and not large" $(ARGS)

test-large: $(READY)
	$(PYTEST) -m large --timeout 1800 $(ARGS)

lint: $(READY)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

bench: $(READY)
	$(ISOLATED) $(VENV)/bin/python benchmarks/bench.py $(ARGS)

soak: $(READY)
	$(ISOLATED) $(VENV)/bin/python benchmarks/soak.py $(or $(ARGS),local --seconds 600)

$(READY): pyproject.toml requirements/test.txt requirements/constraints.txt
	scripts/environment.sh $(VENV) $(PYTHON) $(PINS) -r requirements/test.txt
	touch $@

$(DEMO_READY): pyproject.toml requirements/constraints.txt
	scripts/environment.sh .venv-demo $(PYTHON) $(PINS) -e ".$(if $(DEMO_EXTRA),[$(DEMO_EXTRA)])" numba scipy
	touch $@
