"""The pace says when a job may next use the shared folder. It makes no file call itself."""

import math
import time

# This is over a second, so that the bound also holds over short spans.
_SECONDS_PER_CALL = 1.15
# For how long after a change the next order is likely: when the job is idle, and when it only has some room.
_EAGER_WHEN_IDLE, _EAGER_WHEN_BUSY = 5.0, 1.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.5
# The more jobs a run has, the less often each lists the orders. The client takes as long to write one for each.
_PAUSE_PER_JOB = 0.0005
_SHORTEST_BETWEEN_READINGS, _LONGEST_BETWEEN_READINGS = 0.2, 4.0
_SHORTEST_BETWEEN_MESSAGES, _LONGEST_BETWEEN_MESSAGES = 0.02, 10.0
# The seconds' worth of calls that a job may owe, and still list the orders that the bulletin speaks of.
_MOST_DEBT, _SHORTEST_BETWEEN_LISTINGS = 8.0, 1.0


class CallPace:
    """A job is quick just after a batch has begun or ended, and keeps to one system call a second once it is quiet.

    A quiet job pays for each call afterwards, with a second in which it makes no other. Messages and readings of the
    bulletin do not wait long for that, but together they cost less than it earns, so any debt shrinks.
    """

    def __init__(self) -> None:
        # How many jobs the run has, and how long the last batch took. Neither calls for haste if it is large.
        self.jobs, self.batch_seconds = 1, 0.0
        # A job without room reads the bulletin only to learn that it must stop.
        self.has_room = True
        self._read_at = self._sent_at = -math.inf
        self.restart()

    def restart(self) -> None:
        """Note that a batch has begun or ended."""
        self._changed_at = self._paid_at = time.monotonic()
        self._listed_at = -math.inf

    def spend(self, calls: int) -> None:
        if self._quiet() > _EAGER_WHEN_IDLE:
            self._paid_at = max(self._paid_at, time.monotonic()) + calls * _SECONDS_PER_CALL

    def may_list(self, *, is_idle: bool, has_news: bool) -> bool:
        """Return whether to list the orders now. `has_news` says that the bulletin tells of a change in them."""
        now = time.monotonic()
        if self._quiet() < (_EAGER_WHEN_IDLE if is_idle else _EAGER_WHEN_BUSY):
            is_due = now >= self._listed_at + max(self.jobs * _PAUSE_PER_JOB, self.batch_seconds / 500)
        else:
            is_due = has_news and now >= max(self._listed_at + _SHORTEST_BETWEEN_LISTINGS, self._paid_at - _MOST_DEBT)
        if is_due:
            self._listed_at = now
        return is_due

    def may_read(self) -> bool:
        """Return whether to read the bulletin now."""
        is_due = (now := time.monotonic()) >= self._reading_due()
        if is_due:
            self._read_at = now
        return is_due

    def may_send(self) -> bool:
        """Return whether to send the messages that could wait. They are held longer as a batch grows older."""
        since = max(self._sent_at, self._changed_at)
        pause = min(max(2 * (since - self._changed_at), _SHORTEST_BETWEEN_MESSAGES), _LONGEST_BETWEEN_MESSAGES)
        is_due = (now := time.monotonic()) >= since + pause
        if is_due:
            self._sent_at = now
        return is_due

    def pause(self) -> float:
        """Return how long the job may sleep before it asks again."""
        until_reading = self._reading_due() - time.monotonic()
        return max(min(self._quiet() / 20, until_reading, _LONGEST_PAUSE), _SHORTEST_PAUSE)

    def _reading_due(self) -> float:
        if self._quiet() < _EAGER_WHEN_IDLE:
            return self._read_at + _SHORTEST_BETWEEN_READINGS + self._quiet() / 5
        latest = self._read_at + _LONGEST_BETWEEN_READINGS
        return min(self._paid_at, latest) if self.has_room else latest

    def _quiet(self) -> float:
        return time.monotonic() - self._changed_at
