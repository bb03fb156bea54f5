"""The SLURM back end."""

from ..common.pool.site_backend import SiteBackend
from .dialect import Slurm


class SlurmBackend(SiteBackend):
    speaks = Slurm
