"""Asks the function that the user gave as `backoff` how long to wait before a task is tried again.

That is done here, where the exception is whole. The response that it holds may not be able to travel.
"""

import functools
import pickle
from typing import Any

from ...packing.classes import keeping_known_classes
from ...protocol.requests import Backoff
from ...system.time_spans import finite_pause


def pause_after(error: BaseException, position: int, backoff: Backoff) -> float | None:
    """Return the seconds to wait, or None if the task at this position is not to be tried again."""
    attempt = backoff.retried.get(position, 0) + 1
    if attempt > backoff.retries:
        return None
    try:
        answer = _loaded(backoff.function)(error, attempt)
        return None if answer is None else finite_pause("its answer", answer)
    except Exception as mistake:
        error.add_note(f"The task was not tried again, because the backoff function failed: {mistake!r}")
        return None


@functools.lru_cache(16)
def _loaded(function: bytes) -> Any:
    with keeping_known_classes():
        return pickle.loads(function)
