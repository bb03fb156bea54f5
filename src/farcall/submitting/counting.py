"""This module numbers identical calls, so that each gets a stream of its own."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..packing.randomness.libraries import Seed
from ..protocol.streams import NUMBERS_IN_A_SERIES, TaskStream
from ..system.processes import at_fork
from ..work.streams import RandomStreams

# The counts are kept with the seeds, which belong to the process.
_lock = threading.Lock()
at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
# The calls that have no number yet, in the order in which they were made.
_waiting: "deque[CallStream]" = deque()


class _Counts:
    """This counts how often one function has been called with each of its arguments since a seed was set.

    An int stands for a call whose only argument it is. Those often come in runs, which are kept as such.
    """

    __slots__ = ("_by_arguments", "_ranges", "_stop", "first", "run")

    def __init__(self, first: int, run: str) -> None:
        # The number that the first of some identical calls gets, and the run that is counting.
        self.first, self.run = first, run
        self._by_arguments: dict[Hashable, int] = {}
        # One call each has had the ints below `_stop`, from 0 on, and so have those of each range.
        self._stop = 0
        self._ranges: list[range] = []

    def so_far(self, arguments: Hashable) -> int:
        count = self.first + self._by_arguments.get(arguments, 0)
        if type(arguments) is int:
            count += 0 <= arguments < self._stop
            for values in self._ranges:
                count += arguments in values
        return count

    def take(self, arguments: Hashable) -> int:
        number = self.so_far(arguments)
        if arguments == self._stop:
            self._stop += 1
        else:
            self._by_arguments[arguments] = self._by_arguments.get(arguments, 0) + 1
        return number

    def take_range(self, values: range) -> "_Counts":
        """Count a call for each of the values, and return the counts as they were before."""
        before = _Counts(self.first, self.run)
        before._stop, before._ranges = self._stop, self._ranges[:]
        before._by_arguments = {key: n for key, n in self._by_arguments.items() if type(key) is int and key in values}
        self._ranges.append(values)
        return before


class Numbering:
    """A numbering numbers the calls that one executor makes while some seeds are in force.

    Executors go on counting where others have stopped. But one that opens the `journal` of an earlier one is making
    that one's calls again, so each journal has a series of numbers of its own, which each `run` starts anew.
    """

    def __init__(self, seeds: Sequence[Seed], journal: str | None, run: str) -> None:
        self.seeds, self._journal, self._run = seeds, journal, run if journal else ""
        # As in a `TaskStream`. It is one object so that a batch's pickle holds it once.
        self.named = tuple([(seed.library, seed.digest or b"") for seed in seeds])

    def take(self, family: bytes, arguments: Hashable) -> tuple[int, ...]:
        """Return the call's number under each seed."""
        with _lock:
            _number_waiting_calls()
            return self._take(family, arguments)

    def take_range(self, family: bytes, values: range) -> Callable[[int], tuple[int, ...]]:
        """Number a call for each of the values, in a time that does not depend on how many they are."""
        with _lock:
            _number_waiting_calls()
            before = [self._counts(seed, family).take_range(values) for seed in self.seeds]
        return lambda value: tuple([counts.so_far(value) for counts in before])

    def _take(self, family: bytes, arguments: Hashable) -> tuple[int, ...]:
        return tuple([self._counts(seed, family).take(arguments) for seed in self.seeds])

    def _counts(self, seed: Seed, family: bytes) -> _Counts:
        by_journal: dict[str | None, _Counts] = seed.counts.setdefault(family, {})
        counts = by_journal.get(self._journal)
        if counts is None or counts.run != self._run:
            first = counts.first if counts else len(by_journal) * NUMBERS_IN_A_SERIES
            counts = by_journal[self._journal] = _Counts(first, self._run)
        return counts


class CallStream(RandomStreams):
    """This is the stream of a call of `submit`.

    To keep that quick, the call only takes its place in line. It is numbered when its stream or a later one is needed.
    `tag` makes of `arguments` what stands for them. It must take no lock.
    """

    __slots__ = ("_arguments", "_numbering", "_stream", "_tag")

    def __init__(self, numbering: Numbering, family: bytes, arguments: Any, tag: Callable[[Any], Hashable]) -> None:
        self.seeds, self.family, self._numbering = numbering.named, family, numbering
        self._arguments, self._tag = arguments, tag
        self._stream: TaskStream | None = None
        _waiting.append(self)

    def of_rows(self, rows: Sequence[int]) -> list[TaskStream]:
        with _lock:
            while self._stream is None:
                _waiting.popleft()._take_number()
            return [self._stream] * len(rows)

    def _take_number(self) -> None:
        arguments = self._tag(self._arguments)
        self._stream = self.seeds, self.family, arguments, self._numbering._take(self.family, arguments)


def _number_waiting_calls() -> None:
    while _waiting:
        _waiting.popleft()._take_number()
