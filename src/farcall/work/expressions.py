"""This module defines symbolic indices, such as `farcall.index(n) // 10 + 1`.

An index is an integer expression in one variable, the row i. It can be asked about a whole interval of rows at once, so
the planner finds what a million rows need without looking at each.
"""

import abc
import collections
import functools
import operator
import sys
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

from .intervals import Interval

_UNBOUNDED = 1 << 200
_PREIMAGE_STEPS = 300
_SEARCH_STEPS = 20_000
_MOST_TABULATED = 1 << 21
_SYMBOLS = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.floordiv: "//",
    operator.mod: "%",
}

Operator = Callable[[int, int], int]


def _arithmetic(operation: Operator, *, reflected: bool = False) -> Callable[["Index", "Index | int"], "Index"]:
    def method(self: "Index", other: Any) -> Any:
        if not isinstance(other, Index):
            if not hasattr(other, "__index__"):
                return NotImplemented
            other = Affine(self.size, 0, operator.index(other))
        return _combine(operation, other, self) if reflected else _combine(operation, self, other)

    return method


class Index(abc.ABC):
    """An index has an integer for each i in range(size). Combine indices with +, -, *, // and %."""

    size: int
    # 1 if it never falls, -1 if it never rises, 0 if it is constant, None if unknown.
    direction: int | None
    __array_ufunc__ = None  # So that a NumPy integer on the left defers to the methods below.

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, reflected=True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, reflected=True)
    __floordiv__, __rfloordiv__ = (
        _arithmetic(operator.floordiv),
        _arithmetic(operator.floordiv, reflected=True),
    )
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, reflected=True)

    def __neg__(self) -> "Index":
        return 0 - self

    def _no_value(self, *_: object) -> Any:
        raise TypeError(
            f"the symbolic index {self!r} has no single value. It can index a farcall array, or be a positional "
            "argument of `array`; compare, convert or look it up inside the task."
        )

    # Otherwise `x if i == 0 else y` would silently take one branch for every task.
    __bool__ = __index__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __reduce__ = _no_value
    __hash__ = object.__hash__

    @abc.abstractmethod
    def values(self, start: int, stop: int) -> Sequence[int]:
        """Return the value for each i from `start` up to `stop`."""

    @abc.abstractmethod
    def bounds(self, start: int, stop: int) -> tuple[int, int]:
        """Return two numbers between which all those values lie, inclusive. They are exact for a single i."""

    @abc.abstractmethod
    def preimage(self, low: int, high: int) -> list[Interval]:
        """Return intervals that hold every i whose value is from `low` up to `high`, and perhaps others."""

    @abc.abstractmethod
    def as_data(self) -> list[Any]:
        """Return the index as lists, text and numbers. Journals hold these, and `index_from_data` takes them."""

    def at(self, i: int) -> int:
        return self.values(i, i + 1)[0]

    def first_outside(self, low: int, high: int) -> int | None:
        """Return the first i whose value is not from `low` up to `high`."""
        return self._first(lambda least, most: least < low or most >= high)

    def _first(self, possible: Callable[[int, int], bool]) -> int | None:
        stack = [(0, self.size)] if self.size else []
        for _ in range(_SEARCH_STEPS):
            if not stack:
                return None
            start, stop = stack.pop()
            if possible(*self.bounds(start, stop)):
                if stop - start == 1:
                    return start
                stack += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
        if self.size > _MOST_TABULATED:
            raise ValueError(f"the index {self!r} is too intricate to check over {self.size} tasks; simplify it")
        return next((i for i, value in enumerate(self.values(0, self.size)) if possible(value, value)), None)


class Affine(Index):
    """An affine index is `slope * i + offset`. Most indices are, and all questions about one have exact answers."""

    def __init__(self, size: int, slope: int, offset: int) -> None:
        self.size, self.slope, self.offset = size, slope, offset
        self.direction = (slope > 0) - (slope < 0)

    def __repr__(self) -> str:
        if not self.slope:
            return str(self.offset)
        term = "i" if self.slope == 1 else f"{self.slope} * i"
        return f"{term} {'+-'[self.offset < 0]} {abs(self.offset)}" if self.offset else term

    def as_data(self) -> list[Any]:
        return ["affine", self.size, self.slope, self.offset]

    def values(self, start: int, stop: int) -> Sequence[int]:
        if not self.slope:
            return [self.offset] * (stop - start)
        return range(self.slope * start + self.offset, self.slope * stop + self.offset, self.slope)

    def bounds(self, start: int, stop: int) -> tuple[int, int]:
        first, last = self.slope * start + self.offset, self.slope * (stop - 1) + self.offset
        return (first, last) if first <= last else (last, first)

    def preimage(self, low: int, high: int) -> list[Interval]:
        slope, offset = self.slope, self.offset
        if not slope:
            return [(0, self.size)] if low <= offset < high else []
        if slope < 0:
            slope, offset, low, high = -slope, -offset, 1 - high, 1 - low
        return [(max(0, -((offset - low) // slope)), min(self.size, -((offset - high) // slope)))]


class Table(Index):
    """A table is an index whose values are listed."""

    def __init__(self, entries: Sequence[int]) -> None:
        self.size, self.direction, self._entries = len(entries), None, entries

    def __repr__(self) -> str:
        return f"<{self.size} listed indices>"

    def as_data(self) -> list[Any]:
        return ["table", list(self._entries)]

    def values(self, start: int, stop: int) -> Sequence[int]:
        return self._entries[start:stop]

    def bounds(self, start: int, stop: int) -> tuple[int, int]:
        entries = self._entries[start:stop]
        return min(entries), max(entries)

    @functools.cached_property
    def _by_value(self) -> list[int]:
        return sorted(range(self.size), key=self._entries.__getitem__)

    def preimage(self, low: int, high: int) -> list[Interval]:
        first, last = (bisect_left(self._by_value, edge, key=self._entries.__getitem__) for edge in (low, high))
        # Looking at everything is cheaper than so many single rows, and it cannot happen often.
        if last - first > max(64, self.size // 16):
            return [(0, self.size)]
        return [(i, i + 1) for i in self._by_value[first:last]]


class Operation(Index):
    """An operation combines two indices. It answers by interval arithmetic, and by a table where that is too coarse."""

    def __init__(self, operation: Operator, left: Index, right: Index) -> None:
        self.size, self._operation, self._left, self._right = left.size, operation, left, right
        self.direction = self._direction() if self.size else 0

    def __repr__(self) -> str:
        left, right = (f"({side!r})" if " " in repr(side) else repr(side) for side in (self._left, self._right))
        return f"{left} {_SYMBOLS[self._operation]} {right}"

    def as_data(self) -> list[Any]:
        return [_SYMBOLS[self._operation], self._left.as_data(), self._right.as_data()]

    def _direction(self) -> int | None:
        left, right = self._left.direction, self._right.direction
        if left is None or right is None:
            return None
        left_least, right_least = self._left.bounds(0, self.size)[0], self._right.bounds(0, self.size)[0]
        if self._operation is operator.sub:
            right = -right
        elif self._operation is operator.mod:
            return None
        elif self._operation is not operator.add:
            if not right:
                return left * ((right_least > 0) - (right_least < 0))
            if self._operation is operator.floordiv:
                return None
            if not left:
                return right * ((left_least > 0) - (left_least < 0))
            if min(left_least, right_least) < 0:
                return None
        return None if left * right < 0 else left or right

    def values(self, start: int, stop: int) -> Sequence[int]:
        return list(map(self._operation, self._left.values(start, stop), self._right.values(start, stop)))

    def bounds(self, start: int, stop: int) -> tuple[int, int]:
        (a, b), (c, d) = self._left.bounds(start, stop), self._right.bounds(start, stop)
        operation = self._operation
        if operation in (operator.floordiv, operator.mod) and c <= 0 <= d:
            return -_UNBOUNDED, _UNBOUNDED
        if operation is operator.mod and (c != d or a // c != b // c):
            return (0, d - 1) if c > 0 else (c + 1, 0)
        corners = operation(a, c), operation(a, d), operation(b, c), operation(b, d)
        return min(corners), max(corners)

    @functools.cached_property
    def _table(self) -> Table:
        return Table(self.values(0, self.size))

    def preimage(self, low: int, high: int) -> list[Interval]:
        if (direction := self.direction) is not None:
            sign, edges = (-1, (1 - high, 1 - low)) if direction < 0 else (1, (low, high))
            first, last = (bisect_left(range(self.size), edge, key=lambda i: sign * self.at(i)) for edge in edges)
            return [(first, last)]
        if "_table" in vars(self):
            return self._table.preimage(low, high)
        found: list[Interval] = []
        unsure = collections.deque([(0, self.size)])
        for _ in range(_PREIMAGE_STEPS):
            if not unsure:
                return found
            start, stop = unsure.popleft()
            least, most = self.bounds(start, stop)
            if low <= least and most < high:
                found.append((start, stop))
            elif least < high and low <= most:
                unsure += [(start, (start + stop) // 2), ((start + stop) // 2, stop)]
        return self._table.preimage(low, high) if self.size <= _MOST_TABULATED else [*found, *unsure]


def _combine(operation: Operator, left: Index, right: Index) -> Index:
    if left.size != right.size:
        raise ValueError(f"cannot combine indices of different sizes, {left.size} and {right.size}")
    if operation in (operator.floordiv, operator.mod):
        zero = right._first(lambda least, most: least <= 0 <= most)
        if zero is not None:
            raise ZeroDivisionError(f"the index divides by {right!r}, which is zero at i = {zero}")
    elif isinstance(left, Affine) and isinstance(right, Affine):
        if operation is not operator.mul:
            return Affine(left.size, operation(left.slope, right.slope), operation(left.offset, right.offset))
        if not (left.slope and right.slope):
            slope = left.slope * right.offset + right.slope * left.offset
            return Affine(left.size, slope, left.offset * right.offset)
    return Operation(operation, left, right)


def index_from_data(data: list[Any]) -> Index:
    kind, *parts = data
    if kind == "affine":
        return Affine(*parts)
    if kind == "table":
        return Table(*parts)
    operations = {symbol: operation for operation, symbol in _SYMBOLS.items()}
    return Operation(operations[kind], *map(index_from_data, parts))


def index(n: int) -> Index:
    """Return a symbolic index over `range(n)`: it selects from arrays, and is itself a column of `Executor.array`."""
    if not hasattr(n, "__index__"):
        raise TypeError("n, the size of an index, must be a whole number")
    n = operator.index(n)
    if not 0 <= n <= sys.maxsize:
        raise ValueError(f"an index needs a size from 0 to {sys.maxsize}, not n={n}")
    return Affine(n, 1, 0)
