"""This module keeps track of when each task with a checkpoint stopped, even if its script was killed.

While such a task is out, the journal has a *lease* for it: a time a little ahead, which is renewed with each update of
the run. A process that outlives the script notes when that ended, and the next run cuts the leases down to that.
"""

import contextlib
import shutil
import time
from collections.abc import Collection
from pathlib import Path

from ..blobs.scratch import Scratch
from ..errors import BackendError
from .database import Database

_LEASE = 10_000_000_000
# With a run's number, this names a folder beside the journal whose only entry is removed when the run's script ends.
_ENDED = ".ended-"


class Stops:
    """This has the column `stopped` of the checkpoints. Times are in nanoseconds.

    `ends_with_script` says whether the run's workers stop, or stop changing the project, as soon as the script does.
    """

    def __init__(self, database: Database, *, ends_with_script: bool) -> None:
        self._database, self._needs_a_witness = database, ends_with_script and not database.is_copy
        self._witness: Scratch | None = None
        # By the name of a checkpoint's file. Any thread may set an entry.
        self.times: dict[str, int] = {}
        self._leased: set[str] = set()
        self._earlier = list(database.values.glob(f"{_ENDED}*"))
        end = min([time.time_ns(), *filter(None, map(self._end_noted_in, self._earlier))])
        for (file,) in database.select("SELECT file FROM checkpoints WHERE stopped > ?", end):
            self.times[file] = end
            self._store(file, end)

    def of_stored(self, file: str, stored: object) -> int:
        """Return when the task of an earlier run's checkpoint stopped. Format 2 did not say."""
        return self.times.get(file) or (stored if type(stored) is int else time.time_ns())

    # In the writer's thread

    def renew(self, files: Collection[str]) -> None:
        """Note that the tasks of these checkpoints are out."""
        for file in files:
            self._store(file, self.lease(file))

    def lease(self, file: str) -> int:
        if self._needs_a_witness:
            self._needs_a_witness = False
            with contextlib.suppress(OSError, BackendError):  # The lease then has to do.
                self._own_folder.mkdir(0o700, exist_ok=True)
                self._witness = Scratch("", "running-", str(self._own_folder))
        self._leased.add(file)
        return time.time_ns() + _LEASE

    def settle(self, file: str, stopped: int) -> None:
        self._leased.discard(file)
        self._store(file, stopped)

    def forget(self, file: str) -> None:
        self._leased.discard(file)
        self.times.pop(file, None)

    def after_commit(self) -> None:
        while self._earlier and not self._database.is_copy:
            shutil.rmtree(self._earlier.pop(), ignore_errors=True)

    def close(self) -> None:
        """Note that the run's workers have ended."""
        if self._witness:
            self._witness.close()
            if not self._leased:
                shutil.rmtree(self._own_folder, ignore_errors=True)

    @property
    def _own_folder(self) -> Path:
        return self._database.values / f"{_ENDED}{self._database.run}"

    def _store(self, file: str, stopped: int) -> None:
        self._database.change("UPDATE checkpoints SET stopped = ? WHERE file = ?", stopped, file)

    def _end_noted_in(self, folder: Path) -> int | None:
        """Return when the last run's script ended, if this folder says so and no task has outlived it."""
        query = "SELECT id FROM runs WHERE id = (SELECT max(id) FROM runs WHERE id != ?) AND outlived IS NULL"
        last = [f"{_ENDED}{run}" for (run,) in self._database.select(query, self._database.run)]
        with contextlib.suppress(OSError):
            if folder.name in last and not any(folder.iterdir()):
                return folder.stat().st_mtime_ns
        return None
