"""The digests of the files that tasks have used, by which a file that was only touched or copied is known again.

Workers report only a file's stamp. The client reads each file once, however many workers have used it.
"""

import collections
import functools
import os
import time

from ...system.file_states import PathState, digest_of, has_same_stamp, is_file, state_of, time_to_settle
from ...system.threads import Threads
from ..database import Database

# A smaller file is read before its task's result is shown, since the script may then overwrite it.
_READ_AT_ONCE = 1 << 20
_MOST_REMEMBERED = 100_000
# Beyond the first seconds, reading in the background takes at most this share of the time.
_FREE_SECONDS, _SHARE_OF_TIME = 10.0, 0.25


class FileContents:
    """Works out and stores digests, by a file's name and stamp.

    A small file is read at once. A large one is read by `background`, at a pace that leaves the disk to the tasks. Any
    thread may use this object.
    """

    def __init__(self, database: Database, background: Threads) -> None:
        self._database, self._background = database, background
        self._unsaved: collections.deque[tuple[bytes, int, int, int, bytes]] = collections.deque()
        self._digests: dict[tuple[str, PathState], bytes | None] = {}
        self._opened, self._spent = time.monotonic(), 0.0
        # Nothing is read in the background after this. A copy of the journal would not keep the digests.
        self._deadline = self._opened if database.is_copy else float("inf")

    def note(self, name: str, path: str, state: PathState, *, was_read: bool) -> None:
        """Get the digest of a file that a task has found in this state. If it is large, that is done later."""
        if not is_file(state) or state[3] or not state[2] or (name, state) in self._digests:
            return
        if state[0] <= _READ_AT_ONCE:
            self._keep(name, state, digest_of(path, state))
        elif was_read:
            self._digests[name, state] = None
            self._background.run(functools.partial(self._read_later, name, path, state))

    def is_unchanged(self, name: str, path: str, then: PathState, now: PathState) -> bool:
        """Return whether the path has the content that it had. For a file on a worker, `path` is empty."""
        if has_same_stamp(then, now):
            return True
        if not (is_file(then) and is_file(now)) or then[0] != now[0]:
            return False
        digest = then[3] or self._known(name, then)
        return bool(digest) and digest == (now[3] or (path and self._present(name, path, now)))

    def make_up_for(self, name: str, path: str, state: PathState) -> None:
        """Read a large file that an earlier run had no time for."""
        if state[0] > _READ_AT_ONCE:
            self.note(name, path, state, was_read=True)

    def finish(self, *, waits: bool) -> None:
        """End the reading in the background. If it `waits`, that gets a tenth of the time that the run has taken."""
        now = time.monotonic()
        self._deadline = now + max(_FREE_SECONDS, (now - self._opened) / 10) if waits else now
        if waits:
            self._background.wait_until_idle()

    def save(self) -> None:
        """Store the digests that are new. Only the writer's thread may call this."""
        while self._unsaved:
            self._database.put("contents", *self._unsaved.popleft())

    def _known(self, name: str, state: PathState) -> bytes | None:
        if not state[2]:
            return None
        if digest := self._digests.get((name, state)):
            return digest
        query = "SELECT digest FROM contents WHERE path = ? AND size = ? AND mtime = ? AND ctime = ?"
        found = self._database.select(query, os.fsencode(name), *state[:3])
        return found[0][0] if found else None

    def _present(self, name: str, path: str, state: PathState) -> bytes | None:
        if not (digest := self._known(name, state)):
            is_settled, digest = not time_to_settle(state), digest_of(path, state)
            if is_settled:
                self._keep(name, state, digest)
        return digest

    def _keep(self, name: str, state: PathState, digest: bytes | None) -> None:
        if len(self._digests) > _MOST_REMEMBERED:
            self._digests = {}
        self._digests[name, state] = digest
        if digest:
            self._unsaved.append((os.fsencode(name), state[0], state[1], state[2], digest))

    def _read_later(self, name: str, path: str, state: PathState) -> None:
        now = state_of(path)
        if time.monotonic() < self._deadline and is_file(now) and now[:2] == state[:2] and not self._known(name, state):
            self._block_began = time.monotonic()
            self._keep(name, state, digest_of(path, state, self._goes_on))

    def _goes_on(self) -> bool:
        """Pause between two blocks, so that a task which looks into terabytes does not keep the disk busy for days."""
        seconds = time.monotonic() - self._block_began
        self._spent += seconds
        if self._spent > _FREE_SECONDS and self._deadline == float("inf"):
            time.sleep(seconds / _SHARE_OF_TIME - seconds)
        self._block_began = time.monotonic()
        return self._block_began < self._deadline
