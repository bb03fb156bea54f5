import os

import pytest

from farcall.driver import invariants
from farcall.driver.loop import Driver


def pytest_runtest_setup(item):
    if item.get_closest_marker("engine") and not os.environ.get("LOOPBACK_ONLY"):
        pytest.skip("engines start only under scripts/loopback_only.py")


def pytest_sessionfinish(session):
    """In CI everything is installed, so a skip means that something went untested."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nskipped tests are failures in CI", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_configure():
    """Every driver in this process checks its invariants after each event, while its state is small."""
    handle = Driver.handle

    def handle_and_check(driver, event):
        handle(driver, event)
        stages = driver.ledger.stages
        if len(driver.ledger.tasks) + len(stages) < 100 and sum(s.done.run_count for s in stages) < 200:
            invariants.check(driver)

    Driver.handle = handle_and_check
