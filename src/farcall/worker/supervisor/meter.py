"""Measures a child's memory while a batch runs, and notices if the child has been stopped.

The client needs the peak to tell which task ran out of memory, and how much it should ask for next.
"""

import time

from ...system import processes
from ...system.children import Child

# A shorter batch cannot have filled much memory, and measuring would be a good part of its time.
_WORTH_MEASURING = 0.005
_SHORTEST_PAUSE = 0.1
_SHARE_OF_TIME = 0.01


class Meter:
    """The measurements of one child, which start anew with each batch."""

    def __init__(self, child: Child) -> None:
        self._child, self._pid, self._kills = child, child.process.pid, processes.memory_kills()
        self.peak = 0
        # Whether what the child has started counts. To find that takes a look at every process of the machine.
        self.counts_descendants = True

    def begin(self, now: float) -> None:
        """Start on a batch."""
        # The most bytes that the child and its descendants have held, and the seconds for which it has stood still.
        self.peak, self.stopped_for = 0, 0.0
        self._began, self._due = now, now + _SHORTEST_PAUSE

    def look(self, now: float, *, is_suspended: bool) -> None:
        """Measure the child and all that it has started, if that is due.

        The kernel keeps each process's own peak, but not that of their sum, so this samples. It keeps to a hundredth of
        the time.
        """
        if now < self._due:
            return
        work_began = time.thread_time()
        pids = [self._pid, *self._child.descendants()] if self.counts_descendants else [self._pid]
        together = sum(map(processes.share_of_memory, pids)) if len(pids) > 1 else 0
        self.peak = max(self.peak, together, *map(processes.peak_memory, pids))
        pause = max(_SHORTEST_PAUSE, (time.thread_time() - work_began) / _SHARE_OF_TIME)
        # By pauses and not by the clock, because this process may have been stopped with it.
        self.stopped_for = self.stopped_for + pause if is_suspended or processes.is_stopped(self._pid) else 0
        self._due = now + pause

    def read_peak(self) -> None:
        """Read the child's own peak. That is cheap enough for every turn, so little is missed before a kill."""
        self.peak = max(self.peak, processes.peak_memory(self._pid))

    def end(self, now: float) -> None:
        """Take the last measurement of a batch, and reset the kernel's peak for the next."""
        if now > self._began + _WORTH_MEASURING:
            self.read_peak()
            processes.reset_peak_memory(self._pid)
            self._kills = processes.memory_kills()

    def memory_ran_out(self) -> bool:
        """Return whether the kernel has killed any process for memory since the last batch that was measured."""
        return processes.memory_kills() > self._kills
