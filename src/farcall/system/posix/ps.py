"""What `ps` says of running processes, where there is no /proc."""

import contextlib
import functools
import os
import re
import resource
import sys
import time
from typing import NamedTuple

# Each look starts a program, so memory is looked at less often than on Linux.
_RECENT_SECONDS = 1


class Listed(NamedTuple):
    """One process as `ps` lists it, with its memory in bytes and its age in seconds."""

    parent: int
    memory: int
    age: int
    state: str


def output_of(*command: str) -> str:
    """Return the output of one of the system's programs, or empty text if it cannot be run."""
    import subprocess  # Slow to import, and every worker imports this module.

    env = {"PATH": os.pathsep.join([os.environ.get("PATH", ""), os.defpath, "/sbin"]), "LC_ALL": "C"}
    with contextlib.suppress(OSError):
        return os.fsdecode(subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True).stdout)
    return ""


def _list() -> dict[int, Listed]:
    lines = output_of("ps", "-A", *[f"-o{column}=" for column in ("pid", "ppid", "rss", "etime", "stat")])
    rows = re.findall(r"^ *(\d+) +(\d+) +(\d+) +(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+) +(\S)", lines, re.MULTILINE)
    listed = {}
    for *numbers, state in rows:
        pid, parent, kibibytes, days, hours, minutes, seconds = (int(number or 0) for number in numbers)
        listed[pid] = Listed(parent, kibibytes << 10, ((days * 24 + hours) * 60 + minutes) * 60 + seconds, state)
    return listed


_latest: dict[int, Listed] = {}


@functools.lru_cache(1)
def _list_once_in(period: int) -> None:
    global _latest
    _latest = _list()


def parents() -> dict[int, int]:
    return {pid: listed.parent for pid, listed in _list().items()}


def recent_parents() -> dict[int, int]:
    """Return each process's parent, from a recent look. Questions about memory and state use that same look."""
    _list_once_in(int(time.monotonic() / _RECENT_SECONDS))
    return {pid: listed.parent for pid, listed in _latest.items()}


def has_ended(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    listed = _list().get(pid)
    return listed is not None and listed.state == "Z"


def is_stopped(pid: int) -> bool:
    listed = _latest.get(pid)
    return listed is not None and listed.state == "T"


def age(pid: int) -> float:
    if not (listed := _list().get(pid)):
        raise ProcessLookupError(pid)
    return listed.age + 1  # It is rounded down.


def peak_memory(pid: int) -> int:
    listed = _latest.get(pid)
    return listed.memory if listed else 0


share_of_memory = peak_memory


def reset_peak_memory(pid: int) -> None:
    _latest.pop(pid, None)


def own_memory() -> int:
    """Return the most memory that this process has held so far, which also grows when garbage piles up."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def memory_kills() -> int:
    return 0
