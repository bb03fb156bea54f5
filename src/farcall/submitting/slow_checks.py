"""This module notices when a loop of `submit` spends most of its time on seeing whether globals have changed."""

import time

from ..system.event_log import log
from ..work.calls import PackedFunction
from ..work.environment import WorkerEnvironment

# A check is slow from this long on. So many in a row are worth a warning, once the loop has taken so much CPU time.
SLOW_SECONDS, _FEWEST_CALLS, _FEWEST_SECONDS = 0.001, 20, 1.0
_ADVICE = (
    "each submit of %s takes %.0f ms to see whether its globals have changed, which is most of this loop's time. "
    "If tasks only read a large one, pass it as an argument that is wrapped in farcall.share. Or use map, which "
    "checks once."
)


class SlowChecks:
    """This follows a series of slow checks, and warns once if they dominate. Threads can only delay the warning."""

    def __init__(self) -> None:
        # The length of the present series. While there is one, quick checks are to be noted too, since they end it.
        self.count = 0
        self._has_warned = False
        self._environment: WorkerEnvironment | None = None
        self._seconds = self._began = self._cpu_before = 0.0

    def note(self, function: PackedFunction, started: float, ended: float) -> None:
        # If the script has changed its world, the time went into sending that.
        is_as_before, self._environment = function.environment is self._environment, function.environment
        self._seconds += ended - started
        if self._has_warned or ended - started <= SLOW_SECONDS:
            self.count = 0
        elif not (self.count and is_as_before and self._seconds > (ended - self._began) / 2):
            self.count, self._seconds, self._began, self._cpu_before = 1, 0, ended, time.process_time()
        elif self.count < _FEWEST_CALLS or time.process_time() - self._cpu_before < _FEWEST_SECONDS:
            self.count += 1
        else:
            self._has_warned = True
            log.warning(_ADVICE, function.name, 1000 * self._seconds / max(1, self.count))
