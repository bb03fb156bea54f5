"""The limits that Linux's control groups, of either version, set on this process."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_SELF = Path("/proc/self")


def cpu_limit() -> float:
    quotas = (
        _numbers(folder / "cpu.max") or _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        for folder in _folders("cpu")
    )
    return min((quota[0] / quota[1] for quota in quotas if len(quota) == 2), default=math.inf)


def memory_limit() -> float:
    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    limits = (limit for folder in _folders("memory") for name in names for limit in _numbers(folder / name))
    return min(limits, default=math.inf)


def _folders(controller: str) -> Iterator[Path]:
    """The folder of this process's group, and those of the groups around it, whose limits hold too."""
    groups = {}
    for line in _text(_SELF / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        groups["cgroup" if controller in controllers.split(",") else controllers or "cgroup2"] = PurePosixPath(group)
    for line in _text(_SELF / "mountinfo").splitlines():
        fields = line.split(" ")
        root, mount, kind, options = fields[3], Path(fields[4]), fields[-3], fields[-1]
        if kind in groups and (kind == "cgroup2" or controller in options.split(",")):
            # A container's mount starts at its own group, whatever that is called outside.
            inside = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else PurePosixPath()
            yield from (mount / path for path in (inside, *inside.parents))


def _numbers(path: Path) -> list[int]:
    """Return the numbers in a file, without "max" and "-1", which mean no limit."""
    return [int(word) for word in _text(path).split() if word.isdigit()]


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace")
    return ""
