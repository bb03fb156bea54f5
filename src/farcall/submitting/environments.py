"""Gives each call the `WorkerEnvironment` that holds when it is made."""

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..blobs.digests import digest_of
from ..packing.lending import lending
from ..protocol.surroundings import ChildSetup
from ..work.environment import WorkerEnvironment, World
from ..worker.supervisor.thread_counts import exported_counts
from .packer import Packer
from .surroundings import Observation

_RANKS = "FARCALL_RANKS"


class ProcessOptions(NamedTuple):
    """Holds what the user has asked of the workers' processes."""

    initializer: Callable[..., object] | None = None
    initargs: tuple[Any, ...] = ()
    most_tasks: int | None = None
    # Variables with their values, and those whose values are the client's.
    env: Mapping[str, str] = {}
    passed_on: Sequence[str] = ()


class EnvironmentSource:
    """Gives the environment for each call, which is the same object for as long as nothing in it changes.

    Any thread may use it. The initializer is packed once, and again after a reload.
    """

    def __init__(self, packer: Packer, options: ProcessOptions, *, workers_are_here: bool) -> None:
        self._packer, self.options, self.workers_are_here = packer, options, workers_are_here
        self._lock = threading.RLock()
        # The variables that counted for the latest environment's key.
        self._counted: object = None
        self._current = self._observe(None, packer.world.current())
        # The sources that differ from this one only in their number of ranks. They all share this table.
        self._by_ranks = {0: self}

    def for_ranks(self, ranks: int) -> "EnvironmentSource":
        """Return the source for tasks with so many ranks. As a variable, the number counts in their journal keys."""
        with self._lock:
            if ranks not in self._by_ranks:
                options = self.options._replace(env={**self.options.env, _RANKS: str(ranks)})
                source = EnvironmentSource(self._packer, options, workers_are_here=self.workers_are_here)
                source._by_ranks, self._by_ranks[ranks] = self._by_ranks, source
            return self._by_ranks[ranks]

    def current(self) -> WorkerEnvironment:
        packer = self._packer
        world = packer.world.current()
        observation, environment = self._current
        if environment.world is world and environment.code is packer.bundles and observation.still_holds():
            return environment
        with self._lock:
            self._current = self._observe(environment, world)
            return self._current[1]

    def _observe(self, last: WorkerEnvironment | None, world: World) -> tuple[Observation, WorkerEnvironment]:
        options, packer = self.options, self._packer
        observation = Observation(
            here=self.workers_are_here, passed_on=options.passed_on, first_folder=packer.first_folder
        )
        if not last or last.code is not packer.bundles:
            last = self._prepare(world, observation)
        elif last.world is not world or observation.all_counted != self._counted:
            last = dataclasses.replace(last, world=world, key=self._key(observation))
        env = {**options.env, **observation.passed_on}
        threads = exported_counts()
        if (observation.encoded, env, threads) == (last.surroundings, last.env, last.thread_counts):
            return observation, last
        return observation, dataclasses.replace(last, surroundings=observation.encoded, env=env, thread_counts=threads)

    def _prepare(self, world: World, observation: Observation) -> WorkerEnvironment:
        options, packer = self.options, self._packer
        with lending(allowed=self.workers_are_here):
            cell, maker = packer.initializer(options.initializer, options.initargs)
        if options.initializer:
            packer.world.add_initializer((options.initializer, options.initargs))
        child_setup = ChildSetup(cell, options.most_tasks)
        return WorkerEnvironment(
            code=packer.bundles,
            world=world,
            surroundings=b"",
            child_setup=child_setup,
            blobs=maker.blobs,
            leases=maker.leases,
            env={},
            # Equal set-ups share their workers, as joblib's calls with one initializer must.
            kind=packer.code_id + (digest_of([repr(child_setup).encode()]) if any(child_setup) else ""),
            key=self._key(observation),
            sources=packer.current_collector().sources,
        )

    def _key(self, observation: Observation) -> bytes:
        """What the initializer and the variables add to journal keys."""
        options, keyer = self.options, self._packer.keyer
        self._counted = observation.all_counted
        if not keyer:
            return b""
        from .keying import CommonValue  # Slow to import, and most runs have no journal.

        # Earlier releases gave the script's variables only to local workers, unless they were passed on by name.
        values = [
            CommonValue(f"the variable {name}", value, not self.workers_are_here and name not in options.passed_on)
            for name, value in observation.counted.items()
            if name not in options.env
        ]
        values += [
            CommonValue(f"the variable {name} at an import", former, is_correction=False)
            for name, former in observation.counted_at_imports.items()
            if name not in options.env
        ]
        if errors := observation.warnings_as_errors:
            values.append(CommonValue("the filters that make warnings errors", errors, is_correction=False))
        with lending(allowed=self.workers_are_here):
            return keyer.of_environment(options.initializer, options.initargs, options.env, values)
