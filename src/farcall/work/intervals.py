"""This module has sets and maps of integers. They are kept as intervals, so a million rows in a row cost as one."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Generic, TypeVar

T = TypeVar("T")
_START, _STOP = itemgetter(0), itemgetter(1)

# The integers from the first up to, but without, the second.
Interval = tuple[int, int]


def intervals_of(indices: Sequence[int]) -> list[Interval]:
    """Return the indices as intervals, in their own order."""
    if isinstance(indices, range) and indices.step == 1:
        return [(indices.start, indices.stop)]
    return [(index, index + 1) for index in indices]


class IndexSet:
    """An index set is a set of integers. Its methods take intervals, and iterating gives its intervals in order."""

    __slots__ = ("_edges", "size")

    def __init__(self, start: int = 0, stop: int = 0) -> None:
        # Intervals start at the even positions and stop at the odd ones.
        self._edges = [start, stop] if start < stop else []
        self.size = max(0, stop - start)

    @classmethod
    def of(cls, intervals: Iterable[Interval]) -> "IndexSet":
        found = cls()
        for start, stop in intervals:
            found.add(start, stop)
        return found

    def __bool__(self) -> bool:
        return bool(self._edges)

    def __contains__(self, index: int) -> bool:
        return bool(bisect_right(self._edges, index) % 2)

    def __iter__(self) -> Iterator[Interval]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    def __repr__(self) -> str:
        return f"IndexSet({list(self)})"

    @property
    def interval_count(self) -> int:
        return len(self._edges) // 2

    def add(self, start: int, stop: int) -> None:
        # Rows mostly end, and are taken, in order.
        if self._edges and self._edges[-1] == start < stop:
            self._edges[-1] = stop
            self.size += stop - start
        elif start < stop and not self._edges:
            self._edges, self.size = [start, stop], stop - start
        else:
            self._assign(start, stop, is_member=True)

    def remove(self, start: int, stop: int) -> None:
        if not self._edges:
            return
        if self._edges[0] == start < stop <= self._edges[1]:
            self._edges[:2] = (stop, self._edges[1]) if stop < self._edges[1] else ()
            self.size -= stop - start
        else:
            self._assign(start, stop, is_member=False)

    def _assign(self, start: int, stop: int, *, is_member: bool) -> None:
        """Replace the edges within an interval by those of its own two that border on something else."""
        if start >= stop:
            return
        edges = self._edges
        low, high = bisect_left(edges, start), bisect_right(edges, stop)
        inside = edges[low:high]
        if low % 2:
            inside.insert(0, start)
        if high % 2:
            inside.append(stop)
        self.size += (stop - start if is_member else 0) - (sum(inside[1::2]) - sum(inside[::2]))
        edges[low:high] = [edge for edge, position in ((start, low), (stop, high)) if position % 2 != is_member]

    def covers(self, start: int, stop: int) -> bool:
        return start >= stop or self.next_gap(start) >= stop

    def meets(self, start: int, stop: int) -> bool:
        position = bisect_right(self._edges, start)
        return start < stop and bool(position % 2 or (position < len(self._edges) and self._edges[position] < stop))

    def next_gap(self, index: int) -> int:
        """Return the first integer from `index` on that is not in the set."""
        position = bisect_right(self._edges, index)
        return self._edges[position] if position % 2 else index

    def gaps(self, start: int, stop: int) -> list[Interval]:
        """Return the intervals between `start` and `stop` that are not in the set."""
        edges = [start, *(edge for interval in self.within(start, stop) for edge in interval), stop]
        return [(low, high) for low, high in zip(edges[::2], edges[1::2], strict=True) if low < high]

    def within(self, start: int, stop: int, most: int | None = None) -> list[Interval]:
        """Return the set's intervals between `start` and `stop`, clipped; or only the first `most` of them."""
        edges = self._edges
        if start >= stop or not edges:
            return []
        if len(edges) == 2 and start <= edges[0] and edges[1] <= stop and most != 0:
            return [(edges[0], edges[1])]
        low, high = bisect_right(edges, start) & ~1, bisect_left(edges, stop)
        if most is not None:
            high = min(high, low + 2 * most)
        return [(max(start, edges[at]), min(stop, edges[at + 1])) for at in range(low, high, 2)]

    def take(self, count: int, start: int, stop: int, most_intervals: int) -> list[Interval]:
        """Remove and return the first `count` members between `start` and `stop`."""
        taken: list[Interval] = []
        for low, high in self.within(start, stop, min(count, most_intervals)):
            taken.append((low, min(high, low + count)))
            count -= high - low
            if count <= 0:
                break
        if taken:
            self.remove(taken[0][0], taken[-1][1])
        return taken


class IntervalMap(Generic[T]):
    """An interval map has a value for each of some intervals that do not overlap. An entry is (start, stop, value)."""

    def __init__(self) -> None:
        self._entries: list[tuple[int, int, T]] = []

    def __iter__(self) -> Iterator[tuple[int, int, T]]:
        return iter(self._entries)

    def __getitem__(self, index: int) -> T:
        """Return the value at an index that is known to have one."""
        return self.overlapping(index, index + 1)[0][2]

    def at(self, index: int) -> tuple[int, int, T] | None:
        position = bisect_right(self._entries, index, key=_START) - 1
        return self._entries[position] if position >= 0 and index < self._entries[position][1] else None

    def overlapping(self, start: int, stop: int) -> list[tuple[int, int, T]]:
        return self._entries[self._positions(start, stop)]

    def put(self, start: int, stop: int, value: T) -> None:
        self._replace(start, stop, [(start, stop, value)])

    def stretch(self, start: int, stop: int, value: T) -> None:
        """Put a value. If the entry before holds an equal one, that is lengthened across the gap, to save memory."""
        before = bisect_left(self._entries, start, key=_START) - 1
        if before >= 0 and self._entries[before][2] == value:
            start, stop = self._entries[before][0], max(stop, self._entries[before][1])
        self.put(start, stop, value)

    def remove(self, start: int, stop: int) -> None:
        self._replace(start, stop, [])

    def _replace(self, start: int, stop: int, new: list[tuple[int, int, T]]) -> None:
        """Put new entries in place of an interval. Those that overlap its ends keep the rest of theirs."""
        positions = self._positions(start, stop)
        if old := self._entries[positions]:
            new = [(old[0][0], start, old[0][2]), *new, (stop, *old[-1][1:])]
        self._entries[positions] = [entry for entry in new if entry[0] < entry[1]]

    def _positions(self, start: int, stop: int) -> slice:
        first = bisect_right(self._entries, start, key=_STOP)
        return slice(first, bisect_left(self._entries, stop, key=_START) if start < stop else first)
