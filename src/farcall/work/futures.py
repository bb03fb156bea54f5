"""What the driver leaves in a future, without unpacking anything."""

from concurrent.futures import Future
from typing import Any

# The stored result of a future whose value is still packed.
PACKED: Any = object()


def mark_cancelled(future: Future[Any]) -> None:
    Future.cancel(future)
    future.set_running_or_notify_cancel()
