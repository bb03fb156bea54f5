"""loopback_only.py COMMAND...: run a command in a new network namespace that holds only loopback.

Ray, Dask and dispy look for peers, routes or cloud metadata by default; in here they find none.
Where the system gives no namespace the command still runs, and the tests that start an engine are skipped.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def isolate():
    uid, gid = os.geteuid(), os.getegid()
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET | (CLONE_NEWUSER if uid else 0)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if uid:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    try:
        isolate()
    except (OSError, AttributeError) as error:
        print(f"loopback_only: no network namespace ({error})", file=sys.stderr)
    else:
        os.environ["LOOPBACK_ONLY"] = "1"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.execvp(sys.argv[1], sys.argv[1:])
