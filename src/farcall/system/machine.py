"""What this process may use of its machine: all of it, or what its SLURM job or container was given."""

import contextlib
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path

from . import cgroups
from .event_log import log
from .processes import installed_memory

_NVIDIA_DEVICES = "/proc/driver/nvidia/gpus"
_AMD_DEVICES = "/sys/class/kfd/kfd/topology/nodes"


def cpu_count() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cpus, cgroups.cpu_limit(), _slurm_cpus() or cpus))


def memory_bytes() -> int:
    memory = installed_memory()
    return int(min(memory, cgroups.memory_limit(), _slurm_mebibytes() << 20 or memory))


def gpu_variable() -> str:
    """Return the variable that names this process's devices. On AMD nodes, SLURM may set only the last of these."""
    names = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
    return next((name for name in names if name in os.environ), names[0])


def visible_gpus() -> list[str] | None:
    """The devices that this process may use, as that variable names them. None if nothing says which those are."""
    if (visible := os.environ.get(gpu_variable())) is not None:
        # CUDA stops at a name that is no device's. Users write "-1" for none, and SLURM "NoDevFiles".
        valid = re.split(r"(?:^|,)\s*(?:-|NoDevFiles)", visible)[0]
        return [name for name in map(str.strip, valid.split(",")) if name]
    # SLURM names the devices of a job that has any, and the others are other jobs'.
    if "SLURMD_NODENAME" in os.environ:
        return None
    if os.path.isdir(_NVIDIA_DEVICES):
        return list(map(str, range(len(os.listdir(_NVIDIA_DEVICES)))))
    # AMD's driver lists the processors too, with the id 0.
    count = 0
    for path in Path(_AMD_DEVICES).glob("*/gpu_id"):
        with contextlib.suppress(OSError):  # A device that a control group withholds cannot be read.
            count += path.read_text().strip() != "0"
    return list(map(str, range(count))) or None


def usable_gpus(declared: float) -> float:
    """As many of the declared devices as this process may use."""
    visible = visible_gpus()
    return declared if visible is None else min(declared, len(visible))


def pool_size(workers: int | None, declared: Mapping[str, float]) -> tuple[int, dict[str, float]]:
    """The slots and the totals of a pool on this machine. The user may declare more than is found, except of GPUs."""
    cpus = cpu_count()
    slots = workers or math.ceil(declared.get("CPU", cpus))
    wanted = declared.get("GPU", len(visible_gpus() or ()))
    totals = {"CPU": max(slots, cpus), "memory": memory_bytes(), **declared}
    if wanted:
        totals["GPU"] = usable = usable_gpus(wanted)
        if usable < wanted:
            text = "%g GPUs were declared, but this process may use only %g; see CUDA_VISIBLE_DEVICES"
            log.warning(text, wanted, usable)
    return slots, totals


def _slurm(name: str) -> int:
    """Return the number in one of SLURM's variables, or 0 if it is not set.

    Of a list such as "2(x3),1" it takes the first, since a batch script runs on the first node.
    """
    number = re.match(r"\d+", os.environ.get(f"SLURM_{name}", ""))
    return int(number[0]) if number else 0


def _slurm_cpus() -> int:
    """Return the CPUs that SLURM has given to this process, or 0 outside a job.

    A batch script has its job's CPUs on this node, and each task of `srun` its own part of them.
    """
    per_task, on_node = _slurm("CPUS_PER_TASK"), _slurm("CPUS_ON_NODE")
    if siblings := _slurm("STEP_TASKS_PER_NODE"):
        return per_task or math.ceil(on_node / siblings)
    return per_task * (_slurm("TASKS_PER_NODE") or 1) or on_node


def _slurm_mebibytes() -> int:
    shared = _slurm("MEM_PER_NODE") or _slurm("MEM_PER_GPU") * _slurm("GPUS_ON_NODE")
    return shared // (_slurm("STEP_TASKS_PER_NODE") or 1) or _slurm("MEM_PER_CPU") * _slurm_cpus()
