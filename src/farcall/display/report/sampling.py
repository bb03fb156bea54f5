"""Reads a table once, and keeps a bounded part of it: a random sample, and the rows with the extreme results."""

import bisect
import dataclasses
import heapq
import math
import random
import time
from collections.abc import Iterable, Sequence

from ...journal.notebook.blocks import RowBlock
from ...journal.notebook.spreading import Field, Fields

MOST_RESULTS, EXTREMES = 4, 5
_SAMPLED = 1500
_MOST_FAILURES = 300


@dataclasses.dataclass
class Extremes:
    """These are the rows with the lowest and the highest values of one result, the most extreme first."""

    lowest: list[Fields] = dataclasses.field(default_factory=list)
    highest: list[Fields] = dataclasses.field(default_factory=list)


class _Reservoir:
    """This keeps a uniform sample of the rows that pass. It is Li's algorithm L, which skips most without a look."""

    def __init__(self, size: int) -> None:
        self.rows: list[Fields] = []
        self.seen = 0
        self._size, self._random = size, random.Random(0)
        self._next, self._weight = 0, 1.0

    def add(self, block: RowBlock) -> None:
        while self._next < self.seen + block.size:
            row = _row(block, self._next - self.seen)
            self._next += 1
            if len(self.rows) < self._size:
                self.rows.append(row)
            else:
                self.rows[self._random.randrange(self._size)] = row
            if len(self.rows) == self._size:
                self._weight *= self._random.random() ** (1 / self._size)
                self._next += int(math.log(self._random.random()) / math.log1p(-self._weight))
        self.seen += block.size


class TableSample:
    """This is what the report shows of a table. It stops reading at the `deadline`, and then is not `complete`."""

    def __init__(self, blocks: Iterable[RowBlock], deadline: float) -> None:
        self.done, self.failed = _Reservoir(_SAMPLED), _Reservoir(_MOST_FAILURES)
        # The rows with a result that is a number, but has no place on an axis.
        self.off_scale = _Reservoir(_MOST_FAILURES)
        # By column, for the first few results that are numbers.
        self.extremes: dict[str, Extremes] = {}
        self.is_complete = True
        for block in blocks:
            if time.monotonic() > deadline:
                self.is_complete = False
                break
            if block.columns["state"][0] == "failed":
                self.failed.add(block)
                continue
            self.done.add(block)
            off_scale: set[int] = set()
            for name, fields in block.columns.items():
                if is_result(name) and (name in self.extremes or len(self.extremes) < MOST_RESULTS):
                    if positions := [at for at, field in enumerate(fields) if is_number(field)]:
                        self._note_extremes(name, block, positions)
                    if len(positions) < block.size:
                        off_scale.update(at for at, field in enumerate(fields) if is_off_scale(field))
            for at in sorted(off_scale):
                self.off_scale.add(block.part(at, at + 1))

    def _note_extremes(self, name: str, block: RowBlock, positions: list[int]) -> None:
        fields = block.columns[name]
        extremes = self.extremes.setdefault(name, Extremes())
        for rows, choose, sign in (extremes.lowest, heapq.nsmallest, 1), (extremes.highest, heapq.nlargest, -1):
            for at in choose(EXTREMES, positions, key=fields.__getitem__):
                place = bisect.bisect_right([sign * row[name] for row in rows], sign * fields[at])
                if place < EXTREMES:
                    rows.insert(place, _row(block, at))
                    del rows[EXTREMES:]

    def points(self) -> Sequence[Fields]:
        """Return the sampled rows that have results, with the extreme ones and those off the scale."""
        extreme = [row for each in self.extremes.values() for row in (*each.lowest, *each.highest)]
        return list({row["task"]: row for row in (*self.done.rows, *self.off_scale.rows, *extreme)}.values())


def is_result(column: str) -> bool:
    return column.partition(".")[0] == "result"


def is_number(field: Field) -> bool:
    """Say whether a field has a place on an axis."""
    return (type(field) is float or type(field) is int) and -1e300 < field < 1e300


def is_off_scale(field: Field) -> bool:
    return type(field) is float and not is_number(field)


def _row(block: RowBlock, at: int) -> Fields:
    return {name: fields[at] for name, fields in block.columns.items()}
