"""What the system's C library and its mathematics are called."""

import sys

LIBC, LIBM = ["ucrtbase.dll"] * 2 if sys.platform == "win32" else ["libc.so.6", "libm.so.6"]
