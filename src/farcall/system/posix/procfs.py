"""What Linux's /proc says of running processes."""

import contextlib
import functools
import os
import re
import sys
import time

IS_THERE = sys.platform == "linux" and os.path.exists("/proc/self/stat")
_PAGE_SIZE = os.sysconf("SC_PAGE_SIZE")


def parents() -> dict[int, int]:
    pids = map(int, filter(str.isdigit, os.listdir("/proc")))
    return {pid: int(fields[1]) for pid in pids if (fields := _stat(pid))}


recent_parents = parents


def has_ended(pid: int) -> bool:
    return _stat(pid)[:1] in ([], [b"Z"])


def is_stopped(pid: int) -> bool:
    return _stat(pid)[:1] == [b"T"]


def age(pid: int) -> float:
    if sys.platform != "linux" or not (fields := _stat(pid)):
        raise ProcessLookupError(pid)
    return time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[19]) / os.sysconf("SC_CLK_TCK")


def peak_memory(pid: int) -> int:
    return 1024 * _number(f"{pid}/status", b"VmHWM:")


def reset_peak_memory(pid: int) -> None:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/clear_refs", "wb", buffering=0) as file:
        file.write(b"5")


def share_of_memory(pid: int) -> int:
    return 1024 * _number(f"{pid}/smaps_rollup", b"Pss:")


def own_memory() -> int:
    return int(os.pread(_own_figures(os.getpid()), 64, 0).split()[1]) * _PAGE_SIZE


def memory_kills() -> int:
    return _number("vmstat", b"oom_kill ")


@functools.cache
def _own_figures(pid: int) -> int:
    return os.open("/proc/self/statm", os.O_RDONLY)


def _stat(pid: int) -> list[bytes]:
    return _read(f"{pid}/stat").rpartition(b")")[2].split()


def _number(path: str, label: bytes) -> int:
    match = re.search(rb"\n" + label + rb"\s*(\d+)", _read(path))
    return int(match[1]) if match else 0


def _read(path: str) -> bytes:
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
