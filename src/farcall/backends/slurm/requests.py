"""The ways to ask `sbatch` for a job's CPUs, memory and devices.

The user's own arguments come after farcall's, and win, unless they would give a task less than it asked for.
"""

import math
import re

from ...protocol.resources import NODES
from ..common.pool.dialect import Totals, Way
from . import gres
from .arguments import SbatchArguments
from .nodes import NodeKind

_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_DEVICE_FREE = ("CPU", "memory", NODES)


def ways(
    totals: Totals, users: SbatchArguments, nodes: list[NodeKind], is_whole: bool, default_memory: tuple[float, float]
) -> list[Way]:
    """List the usual way first, and then those that do without options which some sites refuse."""
    fitting = [node for node in nodes if node.holds(totals)]
    expected = dict(totals)
    if is_whole and fitting:
        names = totals.keys() & {"CPU", "memory", "GPU"}
        expected |= {name: min(node.totals[name] for node in fitting) for name in names}
    devices = {name: amount for name, amount in totals.items() if name not in _DEVICE_FREE}
    device_choices = [gres.arguments(devices, users, int(totals.get(NODES, 1)))]
    # A job that does not ask for devices may use them only if it has its node to itself, and any node has them.
    if device_choices[0] and is_whole and nodes and all(node.holds(devices) for node in nodes):
        device_choices.append([])
    has_all_memory = is_whole and all(node.totals["memory"] >= totals.get("memory", 0) for node in nodes)
    memory_choices = [(totals["CPU"], words) for words in _memory_options(totals, users, has_all_memory)]
    per_cpu, per_node = default_memory
    needed = totals.get("memory", 0)
    if memory_choices[0][1] and per_node >= needed and (fitting or not needed):
        # Without an option for it, memory comes with the CPUs.
        memory_choices.append((max(totals["CPU"], math.ceil(needed / per_cpu)), []))
    return [
        Way((*_cpus(int(cpus), totals, users), *memory, *device_words), {**expected, "CPU": max(expected["CPU"], cpus)})
        for device_words in device_choices
        for cpus, memory in memory_choices
    ]


def _cpus(cpus: int, totals: Totals, users: SbatchArguments) -> list[str]:
    """Return the user's arguments, between those for one task with so many CPUs.

    A job of several nodes has one of SLURM's tasks for each CPU, so that `srun` can start any number up to that.
    """
    own, per_gpu = ["--job-name=farcall", "--nodes=1", "--ntasks=1"], users.get("cpus-per-gpu") or ""
    users = users.without("cpus-per-gpu").without("time")
    if NODES in totals:
        nodes, words = int(totals[NODES]), users.without("cpus-per-task").words
        shape = f"--nodes={nodes}", f"--ntasks={nodes * cpus}", f"--ntasks-per-node={cpus}", "--cpus-per-task=1"
        return [own[0], *words, *shape]
    if per_gpu.isdecimal() and "GPU" in totals:  # It excludes --cpus-per-task.
        return [*own, *users.words, f"--cpus-per-gpu={max(int(per_gpu), math.ceil(cpus / totals['GPU']))}"]
    theirs = users.get("cpus-per-task") or ""
    cpus = max(cpus, int(theirs)) if theirs.isdecimal() else cpus
    return [*own, f"--cpus-per-task={cpus}", *users.without("cpus-per-task").words]


def _memory_options(totals: Totals, users: SbatchArguments, has_all_memory: bool) -> list[list[str]]:
    needed = totals.get("memory", 0)
    for option, count in ("mem", 1), ("mem-per-cpu", totals["CPU"]), ("mem-per-gpu", totals.get("GPU", 1)):
        if found := re.fullmatch(r"(\d+)([KMGT]?)B?", (users.get(option) or "").upper()):
            is_enough = not int(found[1]) or int(found[1]) * _UNITS[found[2] or "M"] * count >= needed
            return [[] if is_enough else [f"--{option}={_mebibytes(needed / count)}"]]
    if has_all_memory:
        return [["--mem=0"]]  # That is all of the node's, without which the job could not use its CPUs.
    if needed:
        return [[f"--mem={_mebibytes(needed)}"], [f"--mem-per-cpu={_mebibytes(needed / totals['CPU'])}"]]
    return [[]]


def _mebibytes(amount: float) -> str:
    return f"{math.ceil(amount / _UNITS['M'])}M"
