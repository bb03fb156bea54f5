"""Works out the kind of an access from the flags and the mode of a call that opens or makes something."""

import os

from .trail import Access

# Such a descriptor gives no content.
_ONLY_NAMES = getattr(os, "O_DIRECTORY", 0) | getattr(os, "O_PATH", 0)


def access_by_flags(flags: int, mode: int) -> int:
    """Return the access of an `open`. The mode is that which a new file would get."""
    if flags & _ONLY_NAMES:
        return Access.ASK
    if flags & os.O_CREAT and flags & os.O_EXCL:
        return Access.WRITE | Access.PROBE | (Access.PRIVATE if mode == 0o600 else 0)
    if flags & os.O_TRUNC:
        return Access.WRITE
    if flags & os.O_WRONLY:
        return Access.APPEND if flags & os.O_APPEND else Access.UPDATE
    return Access.UPDATE if flags & (os.O_RDWR | os.O_CREAT) else Access.READ


def access_by_mode(mode: int) -> int:
    """Return the access of a `mkdir`."""
    return Access.MAKE | (Access.PRIVATE if mode == 0o700 else 0)
