"""Lets an exit handler make the process fail.

Python ignores what such a handler raises. With `os._exit`, later handlers would not run, and what the script has
written to open files would be lost. But the status becomes 120 if a standard stream cannot be flushed, as `sys.exit`
documents.
"""

import sys
from typing import Any


def fail_at_exit() -> None:
    """Have the process end as it would, but with the status 120."""
    sys.stderr = _FailingAtLast(sys.stderr)


class _FailingAtLast:
    """Stands in for a stream, and raises from the flush that follows the exit handlers."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError("the script has failed")
