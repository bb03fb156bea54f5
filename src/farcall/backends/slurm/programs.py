"""Running SLURM's programs, and what their refusals mean."""

import os
import re

from ..common.pool import commands
from ..common.pool.dialect import Obstacle
from ..common.pool.job_variables import variables_for_jobs

# What would give a job the size of the one that submits it, or hide jobs from `squeue` and `scancel`.
_INHERITED = re.compile(
    r"SLURM_(?!CONF|CLUSTERS$|JWT$)|SLURMD_|SQUEUE_|SCANCEL_|SINFO_|SBATCH_(WAIT|ARRAY_INX|CPUS_PER_GPU)$"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES$|GPU_DEVICE_ORDINAL$"
)
# The first that matches counts. SLURM has one message for all limits of an account, and may name the limit beside it.
_OBSTACLES = {
    r"(?i)invalid account|account not permitted|fatal": Obstacle.EVERY_JOB,
    r"(?i)jobs per (hour|minute)|rate limit": Obstacle.NOT_NOW,
    r"Submit\w*(Limit|Job)|MaxJobCount": Obstacle.TOO_MANY,
    r"PartitionTimeLimit|WallDuration|MinutesPerJob|time limit is invalid": Obstacle.TOO_LONG,
    r"\b(QOS|Assoc|Max)[A-Z]": Obstacle.THIS_REQUEST,
    r"job submit limit": Obstacle.TOO_MANY,
    r"(?i)timed out|unable to contact|temporarily|try again|connect(ion)? (failure|refused|reset)|zero bytes|standby"
    r"|communication|nodes are busy|node not available|partition not available|too many": Obstacle.NOT_NOW,
}


def run(*command: str) -> str:
    env = {name: value for name, value in variables_for_jobs().items() if not _INHERITED.match(name)}
    if "SLURM_JOB_ID" in os.environ:
        env.pop("TMPDIR", None)  # It may be this job's own, on this node alone.
    if "SBATCH_CLUSTERS" in env:
        env["SLURM_CLUSTERS"] = env["SBATCH_CLUSTERS"]  # Only `sbatch` reads that one, and all must go to one cluster.
    return commands.run(command, env, obstacle_in)


def obstacle_in(words: str) -> Obstacle:
    return next((kind for pattern, kind in _OBSTACLES.items() if re.search(pattern, words)), Obstacle.THIS_REQUEST)


def setting(name: str, text: str) -> str:
    """Return a value from what `scontrol show` printed, or "" if it has none."""
    found = re.search(rf"(?<!\S){name} *= ?(\S*)", text)
    return found[1] if found else ""
