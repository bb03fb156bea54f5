"""Follows one unbroken period of work: how fast each stage goes, and which stages deserve a row.

A run may have many thousands of stages, so an update costs only as much as the stages that are unfinished or have
changed.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ..work.tally import Tally
from . import text

_SAMPLES = 30
# Updates come a few times a second, so a shorter time is not known.
_LEAST_TIMED = 0.5


class Row(NamedTuple):
    """The figures of one stage, or the sums of several, as a view shows them."""

    name: str
    total: int
    done: int
    failed: int
    cancelled: int
    running: int
    rate: str = ""
    time: str = ""

    @property
    def ended(self) -> int:
        return self.done + self.failed + self.cancelled

    def cells(self) -> list[str]:
        """Return the texts of its columns. Those with nothing to say are empty."""
        counts = {"running": self.running, "failed": self.failed, "cancelled": self.cancelled}
        return [
            f"{self.done:,}/{self.total:,} done",
            *[f"{count:,} {word}" if count else "" for word, count in counts.items()],
            self.rate,
            self.time,
        ]


class _Stage:
    """One stage within a period. Its rate comes from recent samples, each a time and the tasks computed by then."""

    def __init__(self, tally: Tally, since: float, earlier: int) -> None:
        self.tally = tally
        # Total, done, failed, cancelled and running, as last observed.
        self.counts = (0, 0, 0, 0, 0)
        self.first = self.last = (since, earlier)
        self._samples = deque([self.first], _SAMPLES)

    def observe(self, now: float) -> None:
        computed = _computed(self.tally)
        if computed != self.last[1]:
            self.last = now, computed
            if now - self._samples[-1][0] >= 1:
                self._samples.append(self.last)
        elif self.tally.pending and not self.tally.running and self.last is self.first:
            # Time spent waiting for its turn says nothing of its speed.
            self.first = self.last = self._samples[0] = (now, computed)

    def row(self, now: float, any_running: bool) -> Row:
        pending = self.tally.pending
        start, before = self._samples[0] if pending else self.first
        seconds, computed = (now if pending else self.last[0]) - start, self.last[1] - before
        row = Row(text.one_line(self.tally.name, 40), *self.counts)
        if seconds < _LEAST_TIMED or computed <= 0 or (pending and not any_running):
            return row
        if pending and self.tally.may_grow:
            return row._replace(rate=text.rate(computed / seconds))
        left = text.duration(max(1, round(pending * seconds / computed)))
        time = f"{left} left" if pending else f"in {text.duration(round(seconds, 1))}"
        return row._replace(rate=text.rate(computed / seconds), time=time)


def _computed(tally: Tally) -> int:
    """Return how many tasks have really run. Reused results take no time, and would distort the rate."""
    return tally.done - tally.reused + tally.failed


def is_news(tally: Tally, earlier: dict[int, int]) -> bool:
    """Return whether a stage has work left, or has done some since it was last shown."""
    return tally.pending > 0 or earlier.get(tally.id) != _computed(tally)


class BusyPeriod:
    """The stages that have been active since the executor was last idle, with the sums of their counts."""

    def __init__(self, started: float, earlier: dict[int, int]) -> None:
        """`earlier` is what each stage had computed before this period. It is kept up to date."""
        self.started = self.last_busy = self._now = started
        self._earlier = earlier
        self._stages: dict[int, _Stage] = {}
        self.unfinished: dict[int, _Stage] = {}
        self._sums = [0] * 5

    def observe(self, tallies: Sequence[Tally], now: float) -> None:
        for t in tallies:
            if t.id not in self._stages:
                if not is_news(t, self._earlier):
                    continue
                self._stages[t.id] = _Stage(t, self._now, self._earlier.get(t.id, 0))
            stage, counts = self._stages[t.id], (t.total, t.done, t.failed, t.cancelled, t.running)
            stage.observe(now)
            if counts != stage.counts:
                self._sums = [s + n - o for s, n, o in zip(self._sums, counts, stage.counts, strict=True)]
                stage.counts, self.last_busy, self._earlier[t.id] = counts, now, _computed(t)
            if t.pending:
                self.unfinished[t.id] = stage
            else:
                self.unfinished.pop(t.id, None)
        self._now = now
        if self.unfinished:
            self.last_busy = now

    def rows(self, most: int) -> list[Row]:
        """Return at most `most` rows, running stages first. The last row sums up the stages that had to be left out."""
        any_running = bool(self._sums[-1])
        if len(self._stages) <= most:
            return [self._stages[key].row(self._now, any_running) for key in sorted(self._stages)]
        chosen = heapq.nsmallest(most - 1, self.unfinished, key=lambda key: (not self._stages[key].tally.running, key))
        finished = (key for key in reversed(self._stages) if key not in self.unfinished)
        chosen += itertools.islice(finished, most - 1 - len(chosen))
        rest = [s - sum(self._stages[key].counts[n] for key in chosen) for n, s in enumerate(self._sums)]
        total, done, failed, cancelled, running = rest
        others = Row(f"{len(self._stages) - len(chosen):,} more stages", total, done, failed, cancelled, running)
        return [*[self._stages[key].row(self._now, any_running) for key in sorted(chosen)], others]
