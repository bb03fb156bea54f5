"""Gives each call the `Setting` that holds when it is made."""

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..blobs.digests import digest_of
from ..packing.lending import lending
from ..protocol.surroundings import Preparation
from ..work.setting import Setting
from ..worker.supervisor.thread_counts import exported_counts
from .packer import Packer
from .surroundings import Observation


class ProcessOptions(NamedTuple):
    """What the user has asked of the workers' processes."""

    initializer: Callable[..., object] | None = None
    initargs: tuple[Any, ...] = ()
    most_tasks: int | None = None
    # Variables with their values, and those whose values are the client's.
    env: Mapping[str, str] = {}
    passed_on: Sequence[str] = ()


class SettingSource:
    """Safe from any thread. The initializer is packed once, and again after a reload."""

    def __init__(self, packer: Packer, options: ProcessOptions, *, workers_are_here: bool) -> None:
        self._packer, self.options, self.workers_are_here = packer, options, workers_are_here
        self._lock = threading.RLock()
        self._current = self._observe(None)

    def current(self) -> Setting:
        self._packer.notice_reloads()
        observation, setting = self._current
        if setting.bundles is self._packer.bundles and observation.still_holds():
            return setting
        with self._lock:
            self._current = self._observe(setting)
            return self._current[1]

    def _observe(self, last: Setting | None) -> tuple[Observation, Setting]:
        options, packer = self.options, self._packer
        if not last or last.bundles is not packer.bundles:
            with lending(allowed=self.workers_are_here):
                cell, maker, key = packer.initializer(options.initializer, options.initargs, options.env)
            preparation = Preparation(cell, options.most_tasks)
            # Equal preparations share their workers, as joblib's calls with one initializer must.
            kind = packer.code_id + (digest_of([repr(preparation).encode()]) if any(preparation) else "")
            last = Setting(packer.bundles, b"", preparation, maker.blobs, maker.leases, {}, kind, key)
        observation = Observation(here=self.workers_are_here, passed_on=options.passed_on)
        env = {**options.env, **observation.passed_on}
        threads = exported_counts()
        if (observation.encoded, env, threads) == (last.surroundings, last.env, last.thread_counts):
            return observation, last
        return observation, dataclasses.replace(last, surroundings=observation.encoded, env=env, thread_counts=threads)
