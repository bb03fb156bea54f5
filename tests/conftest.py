import os

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("engine") and not os.environ.get("LOOPBACK_ONLY"):
        pytest.skip("engines start only under scripts/loopback_only.py")


def pytest_sessionfinish(session):
    """In CI everything is installed, so a skip means that something went untested."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nskipped tests are failures in CI", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
