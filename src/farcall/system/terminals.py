"""Tells whether progress can be redrawn on a terminal, and whether another program is using that just now."""

import contextlib
import os
import sys
from typing import Any

if sys.platform == "win32":
    import ctypes
    import msvcrt

    from .windows.calls import call

    _LINE_INPUT, _TAKES_CODES = 2, 4

    def _mode(stream: Any) -> tuple[int, int]:
        handle, mode = msvcrt.get_osfhandle(stream.fileno()), ctypes.c_uint32()
        call("GetConsoleMode", handle, ctypes.byref(mode))
        return handle, mode.value

    def _enable_codes(stream: Any) -> bool:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # NUL also claims to be a terminal.
            handle, mode = _mode(stream)
            return bool(call("SetConsoleMode", handle, mode | _TAKES_CODES))
        return False

    def in_other_hands(stream: Any) -> bool:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            return not _mode(sys.stdin)[1] & _LINE_INPUT
        return False

else:
    import termios

    def _enable_codes(stream: Any) -> bool:
        return True

    def in_other_hands(stream: Any) -> bool:
        """Whether a line editor or a pager has the terminal, or this is a background job."""
        with contextlib.suppress(AttributeError, OSError, ValueError, termios.error):
            fd = stream.fileno()
            return not termios.tcgetattr(fd)[3] & termios.ICANON or os.tcgetpgrp(fd) != os.getpgrp()
        return False


def can_redraw(stream: Any) -> bool:
    """Whether `stream` is a terminal that takes codes for moving the cursor."""
    return bool(stream.isatty()) and os.environ.get("TERM") != "dumb" and _enable_codes(stream)
