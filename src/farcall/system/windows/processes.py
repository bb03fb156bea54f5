"""What Windows says of running processes and of its memory."""

import contextlib
import ctypes
import sys
import time

assert sys.platform == "win32"

import _winapi  # noqa: E402

from .calls import call, closing, filled, handle_from  # noqa: E402

_QUERY_AND_WAIT = 0x1000 | _winapi.SYNCHRONIZE
_SECONDS_BEFORE_1970 = 11_644_473_600
# Windows cannot reset a peak, so this is what it was when that was asked for.
_earlier_peaks: dict[tuple[int, int], int] = {}


class _MemoryCounters(ctypes.Structure):
    """Windows's `PROCESS_MEMORY_COUNTERS`, with names for the two sizes of the working set."""

    _fields_ = (
        ("size", ctypes.c_uint64),
        ("peak", ctypes.c_size_t),
        ("now", ctypes.c_size_t),
        ("others", ctypes.c_size_t * 6),
    )


def _opened(pid: int) -> contextlib.AbstractContextManager[int]:
    return closing(handle_from("OpenProcess", _QUERY_AND_WAIT, False, pid))


def _created(process: int) -> int:
    times = [ctypes.c_uint64() for _ in range(4)]
    call("GetProcessTimes", process, *map(ctypes.byref, times))
    return times[0].value


def _memory(pid: int) -> tuple[tuple[int, int], _MemoryCounters]:
    """Return a name for a process, and its memory. Ids are soon used again, so the name has its time of creation."""
    with contextlib.suppress(OSError), _opened(pid) as process:
        return (pid, _created(process)), filled("K32GetProcessMemoryInfo", process, _MemoryCounters())
    return (pid, 0), _MemoryCounters()


def has_ended(pid: int) -> bool:
    try:
        with _opened(pid) as process:
            return _winapi.WaitForSingleObject(process, 0) == _winapi.WAIT_OBJECT_0
    except OSError as error:
        return not isinstance(error, PermissionError)


def is_stopped(pid: int) -> bool:
    return False


def age(pid: int) -> float:
    with _opened(pid) as process:
        return time.time() + _SECONDS_BEFORE_1970 - _created(process) / 1e7


def peak_memory(pid: int) -> int:
    process, counters = _memory(pid)
    return int(counters.peak if counters.peak > _earlier_peaks.get(process, 0) else counters.now)


def reset_peak_memory(pid: int) -> None:
    process, counters = _memory(pid)
    _earlier_peaks[process] = counters.peak


def share_of_memory(pid: int) -> int:
    return int(_memory(pid)[1].now)


def own_memory() -> int:
    return int(filled("K32GetProcessMemoryInfo", _winapi.GetCurrentProcess(), _MemoryCounters()).now)


def memory_kills() -> int:
    return 0  # An allocation fails instead.


def installed_memory() -> int:
    status = (ctypes.c_uint64 * 8)(64)
    call("GlobalMemoryStatusEx", status)
    return int(status[1])
