import importlib
import os
import re
import sys
import tempfile

import pytest

from support.processes import ROOT, WATCHER

_unpinned = tempfile.NamedTemporaryFile("r", prefix="unpinned-names-")  # noqa: SIM115
_SLOW_PARTS = "farcall.testing.limits", "farcall.testing.ranks"
_LEFT_TO_LARGE = "test_dispy", "test_hyperqueue", "test_ray_client", "test_several", "test_third_party"
# Engines have no part in what these test, so CI runs them only on local workers.
_ALIKE_EVERYWHERE = "test_a_rate_bounds_starts_and_retries", "test_ranks_fail_together_and_the_error_names_the_first"


def pytest_configure():
    os.environ["UNPINNED_NAMES"] = _unpinned.name
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(WATCHER)]))
    importlib.import_module("support.payload_names.sitecustomize")
    _check_invariants_after_each_event()
    if sys.platform == "win32":
        del sys.modules["_winapi"].CopyFile2  # Wine 8 lacks it, and `shutil` does without.


def _check_invariants_after_each_event():
    """For every driver in this process, while its state is small."""
    from farcall.driver.loop import Driver

    from support import invariants

    handle = Driver.handle

    def handle_and_check(driver, event):
        handle(driver, event)
        nodes = driver.completion.unfinished
        if len(nodes) < 100 and sum(node.done.interval_count for node in nodes if hasattr(node, "done")) < 200:
            invariants.check(driver)

    Driver.handle = handle_and_check


@pytest.fixture(autouse=True)
def _payloads_name_only_what_is_pinned():
    yield
    assert not (names := _unpinned.read()), f"a payload holds a name that is not pinned: {names}"


@pytest.fixture(autouse=True)
def _no_seed_outlives_a_test():
    yield
    from farcall.packing.randomness.libraries import current_seeds, libraries

    for seed in current_seeds():
        libraries[seed.library].start_stream(None)


def pytest_itemcollected(item):
    """The conformance suite has no marks of its own. Its tests of limits and ranks take a second each."""
    if not getattr(item, "function", None) or item.function.__module__ not in _SLOW_PARTS:
        return
    is_a_repeat = item.name in _ALIKE_EVERYWHERE and (item.path.stem != "test_local" or sys.platform == "win32")
    is_ranks_on_ray = item.path.stem == "test_ray" and item.name.startswith("test_ranks")  # They start as on Dask.
    if is_a_repeat or is_ranks_on_ray or item.path.stem in _LEFT_TO_LARGE:
        item.add_marker("large")
    elif sys.platform != "win32":
        item.add_marker("slow")


def pytest_collection_modifyitems(config, items):
    if sys.platform == "win32":
        names = re.findall(r"^[^#\s]\S*", (ROOT / "tests" / "support" / "not_on_windows.txt").read_text(), re.MULTILINE)
        left_out = [item for item in items if any(name in item.nodeid for name in names)]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    if item.get_closest_marker("engine") and not os.environ.get("LOOPBACK_ONLY"):
        pytest.skip("engines start only under scripts/loopback_only.py")


def pytest_sessionfinish(session):
    """In CI everything is installed, so a skip means that something went untested."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nskipped tests are failures in CI", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
