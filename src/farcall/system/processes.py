"""What the system says of running processes. Where it has no /proc, it says nothing."""

import contextlib
import os
import re
from collections.abc import Iterable


def descendants(ancestor: int) -> list[int]:
    children: dict[int, list[int]] = {}
    with contextlib.suppress(FileNotFoundError):
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            if fields := _stat(pid):
                children.setdefault(int(fields[1]), []).append(pid)
    found = list(children.get(ancestor, ()))
    for pid in found:
        found.extend(children.get(pid, ()))
    return found


def signal_all(pids: Iterable[int], number: int) -> None:
    """A negative id stands for a process group."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def is_stopped(pid: int) -> bool:
    """By a signal, and not by a debugger."""
    return _stat(pid)[:1] == [b"T"]


def peak_memory(pid: int) -> int:
    return 1024 * _number(f"{pid}/status", b"VmHWM:")


def reset_peak_memory(pid: int) -> None:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/clear_refs", "wb") as file:
        file.write(b"5")


def share_of_memory(pid: int) -> int:
    """Bytes in use now. Pages that several processes share are divided among them."""
    return 1024 * _number(f"{pid}/smaps_rollup", b"Pss:")


def memory_kills() -> int:
    """How many processes the kernel has killed for memory, the machine's or a cgroup's."""
    return _number("vmstat", b"oom_kill ")


def _stat(pid: int) -> list[bytes]:
    return _read(f"{pid}/stat").rpartition(b")")[2].split()


def _number(path: str, label: bytes) -> int:
    match = re.search(rb"\n" + label + rb"\s*(\d+)", _read(path))
    return int(match[1]) if match else 0


def _read(path: str) -> bytes:
    try:
        with open(f"/proc/{path}", "rb") as file:
            return file.read()
    except OSError:
        return b""
