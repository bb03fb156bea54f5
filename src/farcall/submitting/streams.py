"""This module has the forms in which the client keeps the random streams of an array."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from ..keys.calls import digest
from ..protocol.streams import TaskStream
from ..work.expressions import Index
from ..work.streams import RandomStreams
from .columns import RowPacker
from .counting import Numbering
from .identities import take_tags

# Shorter ranges are counted value by value, which gives the same streams.
_LONG_RANGE = 4096


class ListedStreams(RandomStreams):
    """These are streams that were worked out row by row."""

    __slots__ = ("_numbering", "_rows", "_size")

    def __init__(self, numbering: Numbering, family: bytes) -> None:
        super().__init__(numbering.named, family)
        self._numbering = numbering
        self._rows: dict[int, tuple[Hashable, tuple[int, ...]]] = {}
        self._size = 0

    def extend(self, rows: Iterable[Sequence[Hashable]]) -> None:
        """Add rows, each given as the tags of its arguments."""
        for tags in rows:
            arguments = tags[0] if len(tags) == 1 else tuple(tags)
            self._rows[self._size] = arguments, self._numbering.take(self.family, arguments)
            self._size += 1

    def extend_from(self, packers: Sequence[RowPacker]) -> None:
        """Add the rows that these packers, one for each column, have packed since the last time."""
        self.extend(zip(*map(take_tags, packers), strict=False))

    def drop(self, start: int, stop: int) -> None:
        """Forget rows that will never run again."""
        for row in range(start, stop):
            del self._rows[row]

    def of_rows(self, rows: Sequence[int]) -> list[TaskStream]:
        return [(self.seeds, self.family, *self._rows[row]) for row in rows]


class RangeStreams(RandomStreams):
    """These are the streams of an array whose one column is a range. A list of its values would have the same."""

    __slots__ = ("_numbers_of", "description", "values")

    def __init__(self, numbering: Numbering, family: bytes, values: range) -> None:
        super().__init__(numbering.named, family)
        self.values, self.description = values, (family, values.start, values.step)
        self._numbers_of: Callable[[int], tuple[int, ...]]
        if len(values) < _LONG_RANGE:
            self._numbers_of = {value: numbering.take(family, value) for value in values}.__getitem__
        else:
            self._numbers_of = numbering.take_range(family, values)

    def of_rows(self, rows: Sequence[int]) -> list[TaskStream]:
        values = map(self.values.__getitem__, rows)
        return [(self.seeds, self.family, value, self._numbers_of(value)) for value in values]


class SymbolicStreams(RandomStreams):
    """These are the streams of an array whose arguments follow from the row's number, and are never listed.

    `descriptions` say how they follow. If `indices` are given, their values tell the rows apart.
    """

    __slots__ = ("_indices", "_numbers", "description")

    def __init__(self, numbering: Numbering, family: bytes, descriptions: object, indices: Sequence[Index]) -> None:
        super().__init__(numbering.named, digest(family, len(indices) or descriptions))
        self._numbers, self._indices = numbering.take(self.family, "all rows"), indices
        self.description = self.family, descriptions, self._numbers

    def of_rows(self, rows: Sequence[int]) -> list[TaskStream]:
        return [
            (self.seeds, self.family, [index.at(row) for index in self._indices] or row, self._numbers) for row in rows
        ]
