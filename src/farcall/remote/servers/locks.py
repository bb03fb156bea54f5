"""Makes a lock on a file of the project hold between the tasks of all copies.

What a task does under a lock reaches others only when its batch's files come home. So the copy keeps it until then.
"""

import threading

from ...errors import FarcallError
from ...system.event_log import log

_WAITS = "tasks on hosts wait for the lock on %s. Each keeps it until it ends, since its files come home only then"
_DEADLOCK = (
    "the task waits for the lock on {path}, and the task that has it waits for one of this task's. On hosts, a task "
    "keeps each lock until it ends. Have all tasks take their locks in the same order"
)


class CopyLocks:
    """The locks that copies have on the client's paths. A copy goes by its root. Any thread may use this."""

    def __init__(self) -> None:
        self._holders: dict[str, str] = {}
        # By copy: the path for which it waits.
        self._wanted: dict[str, str] = {}
        self._lock, self._has_warned = threading.Lock(), False

    def take(self, copy: str, path: str) -> bool:
        """Return whether the copy has the lock now. If not, it must ask again. Raise if it would wait for ever."""
        with self._lock:
            self._wanted.pop(copy, None)
            if (holder := self._holders.setdefault(path, copy)) == copy:
                return True
            while holder in self._wanted:
                if (holder := self._holders.get(self._wanted[holder], "")) == copy:
                    raise FarcallError(_DEADLOCK.format(path=path))
            self._wanted[copy] = path
            if not self._has_warned:
                self._has_warned = True
                log.warning(_WAITS, path)
            return False

    def release(self, copy: str) -> None:
        with self._lock:
            self._holders = {path: holder for path, holder in self._holders.items() if holder != copy}
            self._wanted.pop(copy, None)
