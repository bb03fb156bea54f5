"""The Grid Engine back end."""

from ..common.pool.site_backend import SiteBackend
from .dialect import GridEngine


class GridEngineBackend(SiteBackend):
    """The back end behind `Executor("gridengine")`: the common pool of jobs, in Grid Engine's dialect."""

    speaks = GridEngine
