"""What this machine has to offer."""

import math
import os
from collections.abc import Mapping

_NVIDIA_DEVICES = "/proc/driver/nvidia/gpus"


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def visible_gpus() -> list[str]:
    """The devices that this process may use, as CUDA names them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in visible.split(",") if name]
    return list(map(str, range(len(os.listdir(_NVIDIA_DEVICES))))) if os.path.isdir(_NVIDIA_DEVICES) else []


def pool_size(workers: int | None, declared: Mapping[str, float]) -> tuple[int, dict[str, float]]:
    """The slots and the totals of a pool on this machine. What the user declared overrides what is found."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    slots = workers or math.ceil(declared.get("CPU", cpus))
    gpus = len(visible_gpus())
    return slots, {"CPU": max(slots, cpus), "memory": memory_bytes(), **({"GPU": gpus} if gpus else {}), **declared}
