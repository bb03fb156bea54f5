"""The conformance suite that every back end passes. It needs pytest.

A test module gives it a cluster through a fixture, and subclasses it:

    @pytest.fixture(scope="module")
    def backend():
        with my_cluster(workers=2) as url:
            yield url

    class TestMine(farcall.testing.Conformance):
        pass
"""

import pytest

_PARTS = ("base", "faults", "jobs", "limits", "long_tasks", "random_numbers", "ranks", "values", "world")
pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in _PARTS))

from .faults import Faults  # noqa: E402
from .jobs import Workloads  # noqa: E402
from .limits import Limits  # noqa: E402
from .long_tasks import LongTasks  # noqa: E402
from .random_numbers import RandomNumbers  # noqa: E402
from .ranks import Ranks  # noqa: E402
from .values import ArgumentsAndResults  # noqa: E402
from .world import ScriptsWorld  # noqa: E402

__all__ = ["Conformance"]


class Conformance(ArgumentsAndResults, Workloads, Faults, Limits, LongTasks, RandomNumbers, Ranks, ScriptsWorld):
    """Subclass it, and define the fixture `backend`: the first argument of `Executor`.

    The cluster needs two slots of one CPU each, on workers that see the test's temporary folder. A fixture
    `executor_options` may give further keywords for `Executor`.
    """
