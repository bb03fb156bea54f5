"""The variables and devices of a job. Grid Engine by itself gives a job neither in a way that will do."""

import errno
import itertools
import os
import re
import shlex
import socket

from ..common.pool.job_variables import variables_for_jobs

# What Grid Engine and Bash set for each job, and what names the devices of the client's own.
_NOT_PASSED_ON = re.compile(
    r"SGE_(?!ROOT|CELL|\w+_PORT).*|JOB_(ID|NAME|SCRIPT)|N(SLOTS|HOSTS|QUEUES)|PE|PE_HOSTFILE|QUEUE|REQUEST|REQNAME|ARC"
    r"|RESTARTED|ENVIRONMENT|HOSTNAME|TMP|TMPDIR|(OLD)?PWD|SHLVL|_|SHELLOPTS|BASHOPTS|E?UID|PPID|\w+_VISIBLE_DEVICES"
)
# These hold a job's claims on devices until its process ends.
_claims: list[socket.socket] = []


def exported_variables() -> str:
    """Return shell lines that set the client's variables. `qsub -V` would show them to every user in `qstat -j`."""
    variables = variables_for_jobs()
    names = [name for name in variables if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)]
    return "".join(
        f"export {name}={shlex.quote(variables[name])}\n" for name in names if not _NOT_PASSED_ON.fullmatch(name)
    )


def choose_gpus(count: int) -> None:
    """Name this job's devices in CUDA_VISIBLE_DEVICES, unless the site or `setup=` has."""
    if any(name.endswith("_VISIBLE_DEVICES") for name in os.environ):
        return
    granted = [
        value for name, value in os.environ.items() if re.fullmatch(r"SGE_GPU|SGE_HGR_\w*(gpu|cuda)\w*", name, re.I)
    ]
    # Where Grid Engine only counts devices, farcall's jobs on a node at least keep out of each other's way.
    numbers = (
        re.findall(r"\d+", granted[0])
        if granted
        else itertools.islice(filter(_claim, map(str, itertools.count())), count)
    )
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(numbers)


def _claim(device: str) -> bool:
    """Take a name that only one process of this node can have. Nothing listens under it."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0farcall-gpu-{device}")
    except OSError as error:
        claim.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    _claims.append(claim)
    return True
