"""The back end of a site's batch scheduler, such as SLURM."""

import contextlib
import math
import os
import shutil
import sys
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from ....errors import BackendError
from ....system.variables import belongs_to_the_session
from ...base import Settings
from ..spool.bulletin import go_away
from .backend import PoolBackend
from .dialect import Obstacle, Refused, SiteDialect
from .inheritance import inheritance_for
from .job_variables import variables_for_jobs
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
        inheritance = inheritance_for(settings)
        self.outlives_client, address, launch = bool(inheritance.generation), self.speaks.address(), self._launch()
        self._earlier = earlier = inheritance.to_take_over(launch)
        self._spool = earlier.spool if earlier else inheritance.new_spool(options, settings.run)
        self._dialect = dialect = self.speaks(str(self._spool.path), options.own)
        try:
            if not callable(options.further):
                options.users_words(dialect, {})  # A mistake in them is an error on any machine.
            self._check_programs()
            if not earlier:
                inheritance.create(self._spool, address, launch)
                with self._spool.writing():
                    write_script(dialect, options)
            self._check_options()
            self._watchdog = Watchdog(dialect.folder, address, outlives_client=self.outlives_client)
        except BaseException:
            if not earlier:
                self._spool.remove()
            raise
        self._shapes = SiteShapes(dialect, options)
        inherited = earlier.hand_on(self._shapes, inheritance.generation) if earlier else ()
        self._pool = JobPool(dialect, self._spool, self._shapes, options, inherited=inherited)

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
        if self._earlier and self._earlier.orders:
            self._leave_jobs()
            return
        are_gone = False
        try:
            self._spool.stop_orders()
            self._pool.close()
            are_gone = not self._pool.has_had_jobs or end_jobs(self._dialect, _ENDING_SECONDS)
        finally:
            if are_gone:
                self._watchdog.end()
            else:
                self._watchdog.leave_to_clear_up()
            # While a task may still run, the next run with this journal must be able to find it.
            if are_gone or not self.outlives_client:
                self._spool.remove()

    def _leave_jobs(self) -> None:
        """Stop only this run's batches. Those of an earlier run may be what the script asks for next."""
        try:
            self._pool.close(wait=False)
        finally:
            self._watchdog.end()
            go_away(self._dialect.folder)

    def _launch(self) -> object:
        """Return all that a job takes from the client as it starts. Jobs that started otherwise get no new tasks."""
        options = self._options
        variables = sorted(item for item in variables_for_jobs().items() if not belongs_to_the_session(item[0]))
        given = (
            options.setup,
            options.python,
            options.file_wait,
            str(options.shared_folder),
            sorted(options.own.items()),
        )
        return self.speaks.address(), given, sys.executable, sys.version, os.getcwd(), variables

    def _check_programs(self) -> None:
        dialect = self._dialect
        if missing := [program for program in dialect.programs if not shutil.which(program)]:
            raise BackendError(
                f"{dialect.name}'s {missing[0]} is not on the PATH. Run this on a login node of the cluster, or send "
                "it there with `farcall run --on HOST`."
            )

    def _check_options(self) -> None:
        """Refuse what is wrong whatever the tasks ask for."""
        dialect, options = self._dialect, self._options
        try:
            if not callable(options.further):
                dialect.check(options.users_words(dialect, {}))
        except Refused as refusal:
            if refusal.obstacle is Obstacle.EVERY_JOB:
                raise BackendError(f"{dialect.name} refuses this executor's jobs: {refusal}") from None
