"""The outbox is how a job speaks to its client: in messages, and with a sign of life when there are none."""

import contextlib
import math
import os
import threading
import time

from ....protocol.batches import encode
from ....system.files import remove
from .file_calls import CALLS_TO_WRITE, is_full, is_gone, write_whole
from .messages import BEAT_SECONDS, FULL
from .pace import CallPace

# Beyond so many bytes of reports they are sent at once; and if that keeps failing, further ones are dropped.
_WORTH_SENDING, _MOST_HELD = 1 << 20, 64 << 20
# After so many bytes the job checks that the client still reads. A file counts as the second number at least.
_MOST_UNREAD, _LEAST_FILE = 8 << 20, 64 << 10
_RETRYING_SECONDS = 2
# A folder that is full for less than this ends no run.
FULL_SECONDS = 10


class Outbox:
    """Messages wait here and leave together in one file. They stay until a write succeeds. Any thread may add one."""

    def __init__(self, folder: str, job: str, pace: CallPace) -> None:
        self._folder, self._job, self._pace = folder, job, pace
        self._lock = threading.RLock()
        self._messages: list[tuple[object, ...]] = []
        self._reported_bytes = 0
        # How many files have been sent, and how many of them to earlier clients.
        self._sent = self._sent_to_others = 0
        # When the job last showed that it lives.
        self._shown_at = time.monotonic()
        # A file that the client should have read by now, the bytes sent since, and when to look for it again.
        self._marked, self._since_marked, self._look_at = 0, 0, 0.0
        # When the last write failed, if it did; and since when the reason has been a lack of room.
        self._failed_at = self._full_since = math.inf
        self._sign, self._beats = "", 0

    @property
    def is_stuck(self) -> bool:
        return self._failed_at < math.inf

    @property
    def sent(self) -> int:
        """This is the number of files that the present client was sent."""
        return self._sent - self._sent_to_others

    def turn_to_new_client(self) -> None:
        with self._lock:
            self._sent_to_others, self._marked, self._since_marked = self._sent, self._sent, 0

    def add(self, kind: str, *content: object) -> None:
        """Send a message when the pace next allows, or with the next that cannot wait."""
        with self._lock:
            self._messages.append((kind, *content))

    def send(self, kind: str, *content: object) -> None:
        """Send a message now, or as soon as the folder takes it."""
        with self._lock, contextlib.suppress(OSError):
            self.add(kind, *content)
            self.flush()

    def report(self, key: str, data: bytes, *, is_urgent: bool) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._reported_bytes >= _MOST_HELD or self._is_client_behind():
                return
            self._reported_bytes += len(data)
            self.add("report", key, data)
            if (is_urgent or self._reported_bytes > _WORTH_SENDING) and not self.is_stuck:
                self.flush()

    def flush(self) -> None:
        with self._lock:
            self._pace.spend(CALLS_TO_WRITE)
            try:
                write_whole(self._path(self._sent), data := encode(self._messages))
            except OSError as error:
                self._failed_at = time.monotonic()
                self._full_since = min(self._full_since, self._failed_at) if is_full(error) else math.inf
                raise
            self._messages, self._reported_bytes = [], 0
            self._sent, self._shown_at = self._sent + 1, time.monotonic()
            self._since_marked += max(len(data), _LEAST_FILE)
            self._failed_at = self._full_since = math.inf

    def tend(self, *, is_heard: bool) -> None:
        """Do what has come due. The job calls this at least twice a second. Messages wait while no client hears."""
        with self._lock:
            now = time.monotonic()
            if now > self._failed_at + _RETRYING_SECONDS or (self._messages and is_heard and self._pace.may_send()):
                with contextlib.suppress(OSError):
                    self.flush()
            has_no_room = now > self._full_since + FULL_SECONDS
            # A job that cannot deliver for another reason falls silent, so that its batches go elsewhere.
            if now > self._shown_at + BEAT_SECONDS and (has_no_room or not self.is_stuck):
                self.beat(has_no_room=has_no_room)

    def beat(self, *, has_no_room: bool) -> None:
        """Give the sign of life a new name, which takes one system call and no room."""
        self._beats, self._shown_at = self._beats + 1, time.monotonic()
        old, self._sign = self._sign, f"{self._folder}/alive/{self._job}.{self._beats}"
        if has_no_room:
            self._sign += FULL
        try:
            if old:
                self._pace.spend(1)
                os.rename(old, self._sign)
            else:
                self._pace.spend(2)
                os.close(os.open(self._sign, os.O_WRONLY | os.O_CREAT, 0o600))
        except OSError:
            remove(old)
            self._sign = ""

    def close(self) -> None:
        if self._sign and not self.is_stuck:
            remove(self._sign)

    def _path(self, number: int) -> str:
        return f"{self._folder}/replies/{self._job}.{number:09}"

    def _is_client_behind(self) -> bool:
        """Return whether reports would only pile up, as they do while the client is suspended."""
        if self._since_marked <= _MOST_UNREAD:
            return False
        # A client that reads has had time for the marked file, even if that was a large one.
        if self._sent > self._marked + 1 and time.monotonic() > self._look_at:
            self._pace.spend(1)
            if is_gone(self._path(self._marked)):
                self._marked, self._since_marked = self._sent - 1, 0
            else:
                self._look_at = time.monotonic() + _RETRYING_SECONDS
        return self._since_marked > 3 * _MOST_UNREAD
