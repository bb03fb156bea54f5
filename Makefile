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

.PHONY: demo test test-slow test-root test-large test-oldest test-windows lint bench soak

demo: $(DEMO_READY)
	.venv-demo/bin/python examples/matern.py

test: $(READY)
	$(PYTEST) -m "not slow and not root and not large and not windows" $(ARGS)

# Many of these wait for faults to be noticed.
test-slow: JOBS = 3
test-slow: $(READY)
	$(PYTEST) -m "slow and not root and not large" $(ARGS)

# These mostly wait for time-outs.
test-root: JOBS = 3
test-root: $(READY)
	$(PYTEST) -m "root and not large" $(ARGS)

test-large: $(READY)
	$(PYTEST) -m large --timeout 1800 $(ARGS)

OLDEST_TESTS = tests/backends/test_local.py tests/backends/test_dask.py tests/backends/test_dask_compute.py \
	tests/backends/test_ray.py tests/backends/test_hyperqueue.py::TestConformance tests/ecosystem/test_joblib.py \
	tests/packing/test_native_handles.py tests/packing/test_boosting.py

test-oldest: VENV = .venv-oldest
test-oldest: .venv-oldest/.ready
	$(PYTEST) -m "not slow and not root and not large and not recent" $(OLDEST_TESTS) $(ARGS)

WINDOWS_TESTS = tests/backends/test_local.py::TestLocal tests/system/test_any_system.py \
	tests/journal/test_files.py tests/journal/test_formats.py \
	tests/journal/test_unwatched.py::test_a_change_that_no_record_explains_reruns_all_and_says_why \
	tests/journal/test_unwatched.py::test_a_name_counts_in_quotes_after_a_tilde_and_as_a_pattern \
	'tests/journal/test_task_files.py::test_a_returned_output_must_be_as_it_was_left[out]' \
	tests/packing/test_native_handles.py tests/packing/test_boosting.py \
	tests/ecosystem/test_standard_pool.py::test_what_an_initializer_gets_from_multiprocessing_is_shared_with_the_script \
	tests/test_examples.py::test_the_matern_matrix_equals_scipys

# The second command has a Windows client with Linux workers, which need the same version of Python.
test-windows: .venv-windows/.ready .venv-3.13/.ready
	$(ISOLATED) $(VENV)/bin/python scripts/with_wine.py .venv-windows -m pytest -p no:cacheprovider \
		-m "not slow and not root and not large and not engine" \
		-k "not ctypes-cloudpickle and not cffi-cloudpickle and not random_pairs" $(WINDOWS_TESTS) $(ARGS)
	$(ISOLATED) .venv-3.13/bin/python -m pytest tests/system/test_windows_client.py $(ARGS)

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

.venv-oldest/.ready: pyproject.toml requirements/oldest.txt
	scripts/environment.sh .venv-oldest $(PYTHON) -r requirements/oldest.txt -e .
	touch $@

.venv-windows/.ready: pyproject.toml requirements/windows.txt requirements/constraints.txt | $(READY)
	UV=$(VENV)/bin/uv scripts/windows_environment.sh .venv-windows 3.13 $(PINS) -r requirements/windows.txt
	touch $@

.venv-3.13/.ready: pyproject.toml requirements/constraints.txt
	scripts/environment.sh .venv-3.13 $$(scripts/find_python.sh 3.13) $(PINS) -e ".[dask]" pytest pytest-timeout cffi numba scipy
	touch $@

$(DEMO_READY): pyproject.toml requirements/constraints.txt
	scripts/environment.sh .venv-demo $(PYTHON) $(PINS) -e ".$(if $(DEMO_EXTRA),[$(DEMO_EXTRA)])" numba scipy
	touch $@
