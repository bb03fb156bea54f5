"""The SLURM back end."""

from ..common.pool.site_backend import SiteBackend
from .dialect import Slurm


class SlurmBackend(SiteBackend):
    """The back end behind `Executor("slurm")`: the common pool of jobs, in SLURM's dialect."""

    speaks = Slurm
    spans_nodes = True
