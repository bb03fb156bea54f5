"""Starts the ranks: with `srun` in a job that has several nodes, and else with MPI's own `mpiexec`.

An MPI library finds the other ranks only under a launcher that speaks its protocol. Under any other, each rank silently
takes itself for the only one, which the child detects.
"""

import functools
import math
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from typing import IO

from ....protocol.batches import Order
from ....system.children import APART

_BOOTSTRAP = os.path.abspath(os.path.join(__file__, *[os.pardir] * 4, "shipping", "bootstrap.py"))
# Where each launcher puts a process's rank: MPICH's and its relatives', Open MPI's, SLURM's, and farcall itself.
_RANK_VARIABLES = "PMI_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "RANK"
# A worker that was itself started as a rank has these, and they are not about this task.
OF_ANOTHER_LAUNCH = re.compile(r"RANK|PMI_.*|PMIX_(?!MCA_).*|OMPI_COMM_WORLD_.*")
# By these, `mpiexec` would find the worker's job, and place ranks in all of it and through its scheduler.
_OF_THE_SCHEDULER = re.compile(r"(SLURM|SGE|PBS|LSB)_.*|PE_HOSTFILE")
# The engine has already counted the CPUs, and other tasks share the node. So no launcher may count again or bind ranks
# to the first cores. These are for Open MPI 4, Open MPI 5 and Intel MPI; MPICH does neither.
_UNBOUND = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": "slot:oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "I_MPI_PIN": "0",
}
_ANSWER_SECONDS = 30


def launch(order: Order, env: Mapping[str, str], port: int, log: IO[bytes]) -> "list[subprocess.Popen[bytes]]":
    """Have each rank's supervisor started, with these variables, and return the processes that were started here."""
    program = [sys.executable, "-P", _BOOTSTRAP, "worker.supervisor.ranks.supervising", "main", str(port)]

    def start(command: list[str], env: Mapping[str, str]) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **APART)

    env = {name: value for name, value in env.items() if not OF_ANOTHER_LAUNCH.fullmatch(name)}
    if order.nodes:
        shape = [f"--nodes={order.nodes}", f"--ntasks={order.ranks}", f"--cpus-per-task={order.threads}"]
        shape.append(f"--ntasks-per-node={math.ceil(order.ranks / order.nodes)}")
        return [start(["srun", *shape, "--export=ALL", *program], env=env)]
    env = {name: value for name, value in env.items() if not _OF_THE_SCHEDULER.fullmatch(name)}
    if mpiexec := _mpiexec(env):
        return [start([mpiexec, "-n", str(order.ranks), *program], env=_UNBOUND | env)]
    return [start(program, env={**env, "RANK": str(rank)}) for rank in range(order.ranks)]


def own_rank() -> int:
    """Return the rank of a process that `launch` has had started."""
    return next(int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ)


def gang_address() -> str:
    """Return the address of the node on which `launch` was called, in a process that it has had started."""
    return os.environ.get("SLURM_LAUNCH_NODE_IPADDR", "127.0.0.1")


@functools.cache
def srun_variables() -> Mapping[str, str]:
    """Return the variable that has `srun` speak the protocol of this MPI, unless the user or the site has chosen one.

    Open MPI speaks PMIx. MPICH, and Intel MPI and MVAPICH which derive from it, speak PMI-2.
    """
    config = _answer("scontrol", "show", "config")
    if "SLURM_MPI_TYPE" in os.environ or re.search(r"^MpiDefault\s*= (?!none|\(null\))\S", config, re.MULTILINE):
        return {}
    mpiexec = _mpiexec(os.environ)
    is_open_mpi = mpiexec and re.search("Open ?(MPI|RTE)", _answer(mpiexec, "--version"))
    wanted = "pmix" if is_open_mpi else "pmi2"
    return {"SLURM_MPI_TYPE": wanted} if wanted in _answer("srun", "--mpi=list").split() else {}


def _mpiexec(env: Mapping[str, str]) -> str | None:
    """Find the launcher. One that was installed beside this Python belongs to the library that its mpi4py loads."""
    folders = os.path.dirname(sys.executable), env.get("PATH", os.defpath)
    return shutil.which("mpiexec", path=os.pathsep.join(folders))


def _answer(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_ANSWER_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout + done.stderr
