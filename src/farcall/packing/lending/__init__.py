"""Lends the script's `multiprocessing` locks, pipes and shared memory to workers on the same machine.

The standard pool passes them on by forking. A worker here is a new interpreter, so it asks the script's process:
for a descriptor of each pipe and block of memory, and for each operation on a lock, which has no name to open it by.
"""

import contextlib
import contextvars
from collections.abc import Iterator

is_allowed = contextvars.ContextVar("is_allowed", default=False)


@contextlib.contextmanager
def lending(*, allowed: bool) -> Iterator[None]:
    """Say whether what is packed meanwhile goes to workers on this machine, as they start."""
    token = is_allowed.set(allowed)
    try:
        yield
    finally:
        is_allowed.reset(token)
