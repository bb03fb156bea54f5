"""The back end of a site's batch scheduler, such as SLURM."""

import contextlib
import math
import shutil
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from ....errors import BackendError
from ...base import Settings
from ..spool.client import Spool
from .backend import PoolBackend
from .dialect import Obstacle, Refused, SiteDialect
from .options import option_names, read_options
from .pool import JobPool
from .script import write_script
from .site_shapes import SiteShapes
from .watchdog import Watchdog, end_jobs
from .worker import idle_seconds

_ENDING_SECONDS = 7


class SiteBackend(PoolBackend):
    """A pool whose jobs run one script, with a watchdog that ends them. A subclass names the dialect."""

    speaks: ClassVar[type[SiteDialect]]
    overhead = 0.02
    batch_seconds = 0.5

    @classmethod
    def options_for(cls, target: Any) -> Collection[str]:
        return option_names(cls.speaks)

    def __init__(self, settings: Settings) -> None:
        self._options = options = read_options(settings, self.speaks)
        self._spool = Spool(options.shared_folder / f"farcall-{settings.run}", options.file_wait)
        self._dialect = dialect = self.speaks(str(self._spool.path), options.own)
        try:
            self._prepare()
            self._watchdog = Watchdog(dialect)
        except BaseException:
            self._spool.remove()
            raise
        self._shapes = SiteShapes(dialect, options)
        self._pool = JobPool(dialect, self._spool, self._shapes, options)

    def check(self, resources: Mapping[str, float], duration: float) -> None:
        self._shapes.of(resources, duration)

    def most_memory(self, resources: Mapping[str, float]) -> float:
        return self._shapes.most_memory()

    def site_facts(self) -> Mapping[str, str]:
        """Say what has been learned of the site, for `farcall doctor`."""
        facts = {}
        with contextlib.suppress(Refused):
            facts = self._dialect.facts()
        for shape in list(self._shapes.by_name.values())[:1]:
            if shape.ways[0].words:
                facts["a job asks for"] = " ".join(shape.ways[0].words)
            longest = self._shapes.allowed_time(shape, math.inf)
            facts["time limit"] = f"{longest / 3600:.3g} h" if shape.longest_time < math.inf else "none was met"
            facts["wait in the queue"] = f"{shape.queue_wait:.0f} s"
            facts["idle jobs stay"] = f"{idle_seconds(self._options.idle, shape.queue_wait):.0f} s"
        return facts

    def close(self) -> None:
        are_gone = False
        try:
            self._spool.stop_orders()
            self._pool.close()
            are_gone = not self._pool.has_submitted or end_jobs(self._dialect, _ENDING_SECONDS)
        finally:
            self._watchdog.release(jobs_are_gone=are_gone)
            self._spool.remove()

    def _prepare(self) -> None:
        """Make the run's folder, and refuse what is wrong whatever the tasks ask for."""
        dialect, options = self._dialect, self._options
        users = None if callable(options.further) else options.users_words(dialect, {})
        if missing := [program for program in dialect.programs if not shutil.which(program)]:
            raise BackendError(
                f"{dialect.name}'s {missing[0]} is not on the PATH. Run this on a login node of the cluster, or send "
                "it there with `farcall run --on HOST`."
            )
        self._spool.create()
        with self._spool.writing():
            write_script(dialect, options)
        try:
            if users is not None:
                dialect.check(users)
        except Refused as refusal:
            if refusal.obstacle is Obstacle.EVERY_JOB:
                raise BackendError(f"{dialect.name} refuses this executor's jobs: {refusal}") from None
