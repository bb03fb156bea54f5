"""The arithmetic of strided memory: which views overlap, and how to lay a group out without what lies between them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

_LARGEST_ALIGNMENT = 16


class Extent(NamedTuple):
    """Where the items of a view are. It has at least one, and all measures are in bytes."""

    # Of the first item: in the process's memory, or from the start of a block.
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    is_writable: bool

    def bounds(self, period: int = 0) -> tuple[int, int]:
        """Its lowest address and the one past its highest, leaving out the axes that step by multiples of `period`."""
        low, high = self.address, self.address + self.itemsize
        for count, stride in zip(self.shape, self.strides, strict=True):
            if period and stride % period == 0:
                continue
            if stride < 0:
                low += stride * (count - 1)
            else:
                high += stride * (count - 1)
        return low, high

    def steps(self) -> list[tuple[int, int]]:
        """The length of the stride and the count of each axis that has several items, the shortest stride first."""
        return sorted((abs(stride), count) for count, stride in zip(self.shape, self.strides, strict=True) if count > 1)

    def is_dense(self) -> bool:
        """Whether its items fill its bounds, each byte once."""
        filled = self.itemsize
        for stride, count in self.steps():
            if stride != filled:
                return False
            filled *= count
        return True


def overlapping(extents: Sequence[Extent]) -> list[list[Extent]]:
    """The groups of two or more extents that may have a byte in common which one of them can change."""
    groups, undecided = [], _runs(extents, [extent.bounds() for extent in extents])
    while undecided:
        group = undecided.pop()
        if len(parts := _interleaved(group)) != 1 or len(parts[0]) < len(group):
            undecided += parts
        elif any(extent.is_writable for extent in group):
            groups.append(group)
    return groups


def _runs(extents: Sequence[Extent], intervals: Sequence[tuple[int, int]]) -> list[list[Extent]]:
    """The groups of two or more extents whose intervals are chained by overlaps."""
    runs: list[list[Extent]] = []
    reach = -1
    for (start, stop), extent in sorted(zip(intervals, extents, strict=True)):
        if start >= reach:
            runs.append([])
        runs[-1].append(extent)
        reach = max(reach, stop)
    return [run for run in runs if len(run) > 1]


def _interleaved(group: list[Extent]) -> list[list[Extent]]:
    """Split a group whose members take turns, as the columns of a matrix do."""
    for period in _periods(group):
        if (origin := _origin(group, period)) is not None:
            parts = _runs(group, [_window(extent, period, origin) for extent in group])
            if len(parts) != 1 or len(parts[0]) < len(group):
                return parts
    return [group]


def _periods(group: Sequence[Extent]) -> list[int]:
    return sorted({stride for extent in group for stride, _ in extent.steps() if stride}, reverse=True)


def _window(extent: Extent, period: int, origin: int) -> tuple[int, int]:
    """The part of each period, counted from `origin`, that the extent can touch."""
    low, high = extent.bounds(period)
    start = (low - origin) % period
    return start, start + high - low


def _origin(group: Sequence[Extent], period: int) -> int | None:
    """An address from which periods can be counted so that no window crosses the end of one, if there is any."""
    lowest = min(extent.bounds()[0] for extent in group)
    windows = sorted(_window(extent, period, lowest) for extent in group)
    reach = max(stop for _, stop in windows) - period
    for start, stop in windows:
        if start >= reach:
            return lowest + start
        reach = max(reach, stop)
    return None


def laid_out(group: Sequence[Extent]) -> list[Extent]:
    """The places of a group's members in a block of their own, in which they overlap exactly as they do now."""
    places = list(group)
    itemsize, first = group[0].itemsize, group[0].address
    measures = [measure for extent in group for measure in (extent.address - first, *extent.strides)]
    if all(extent.itemsize == itemsize for extent in group) and math.gcd(itemsize, *measures) == itemsize:
        while narrower := _without_a_gap(places):
            places = narrower
        alignment = 1
    else:
        alignment = max(math.gcd(extent.itemsize, _LARGEST_ALIGNMENT) for extent in group)
    lowest = min(place.bounds()[0] for place in places)
    return [place._replace(address=place.address - lowest + lowest % alignment) for place in places]


def _without_a_gap(group: Sequence[Extent]) -> list[Extent] | None:
    """The group without a part of each period that no member touches, such as the other columns of a matrix."""
    for period in _periods(group):
        origin = _origin(group, period)
        if origin is None:
            continue
        width = max(_window(extent, period, origin)[1] for extent in group)
        if width < period:
            return [_narrowed(extent, period, origin, width) for extent in group]
    return None


def _narrowed(extent: Extent, period: int, origin: int, width: int) -> Extent:
    periods, rest = divmod(extent.address - origin, period)
    strides = tuple(stride if stride % period else stride // period * width for stride in extent.strides)
    return extent._replace(address=periods * width + rest, strides=strides)
