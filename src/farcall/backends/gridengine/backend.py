"""The Grid Engine back end."""

from ..common.pool.site_backend import SiteBackend
from .dialect import GridEngine


class GridEngineBackend(SiteBackend):
    speaks = GridEngine
