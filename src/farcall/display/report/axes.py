"""Chooses an axis for the fields of a column: linear, logarithmic or by category."""

import math
import statistics
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ...journal.notebook.spreading import Field
from .sampling import is_number

_MOST_CATEGORIES = 8
_MOST_TICKS = 5
# So much of an axis stays free at each end; and so much is for None, if that is among its values.
_MARGIN, _FOR_NONE = 0.05, 0.2


class Axis(NamedTuple):
    """An axis gives a field its place from 0 to 1, or None if it has none. Each tick is a place with its label."""

    place: Callable[[Field], float | None]
    ticks: list[tuple[float, str]]
    is_logarithmic: bool = False


def axis_for(fields: Sequence[Field]) -> Axis | None:
    """Return an axis for these fields, unless they are of many values that are not numbers."""
    numbers = [field for field in fields if is_number(field)]
    if numbers and all(field is None or type(field) in (int, float) for field in fields):
        return _with_none(numeric_axis(numbers)) if None in fields else numeric_axis(numbers)
    labels = sorted(set(map(str, fields)))
    if not 0 < len(labels) <= _MOST_CATEGORIES:
        return None
    places = {label: (position + 0.5) / len(labels) for position, label in enumerate(labels)}
    return Axis(lambda field: places.get(str(field)), [(place, label) for label, place in places.items()])


def _with_none(axis: Axis) -> Axis:
    """Return the axis with a place for None before its numbers, as for a depth that has no limit."""

    def place(field: Field) -> float | None:
        if field is None:
            return _MARGIN
        return None if (share := axis.place(field)) is None else moved(share)

    def moved(share: float) -> float:
        return _FOR_NONE + (1 - _FOR_NONE) * share

    ticks = [(_MARGIN, "None"), *((moved(share), label) for share, label in axis.ticks)]
    return Axis(place, ticks, axis.is_logarithmic)


def numeric_axis(numbers: Sequence[float]) -> Axis:
    low, high = min(numbers), max(numbers)
    is_logarithmic = _suits_a_logarithm(numbers)
    scale: Callable[[float], float] = math.log10 if is_logarithmic else float
    start, span = scale(low), scale(high) - scale(low)

    def place(field: Field) -> float | None:
        if not is_number(field):
            return None
        return _MARGIN + (1 - 2 * _MARGIN) * (scale(field) - start) / span if span else 0.5

    marks = _decades(low, high) if is_logarithmic else _round_numbers(low, high, set(map(type, numbers)) == {int})
    return Axis(
        place, [(place(mark) or 0, label) for mark, label in zip(marks, _labels(marks), strict=True)], is_logarithmic
    )


def _suits_a_logarithm(numbers: Sequence[float]) -> bool:
    """Say whether they span two decades, and their median lies nearer to the middle on that scale."""
    low, high, median = min(numbers), max(numbers), statistics.median(set(numbers))
    if low <= 0 or high < 100 * low:
        return False
    logarithmic = (math.log(median) - math.log(low)) / (math.log(high) - math.log(low))
    return abs(logarithmic - 0.5) < abs((median - low) / (high - low) - 0.5)


def _decades(low: float, high: float) -> list[float]:
    powers = range(math.ceil(math.log10(low) - 1e-9), math.floor(math.log10(high) + 1e-9) + 1)
    return [mark for power in powers[:: math.ceil(len(powers) / _MOST_TICKS)] if (mark := 10.0**power)]


def _round_numbers(low: float, high: float, are_whole: bool) -> list[float]:
    if high - low <= max(1e-300, 1e-12 * abs(high)):
        return [low]
    least = max((high - low) / _MOST_TICKS, are_whole)
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)
    slack = _MARGIN * (high - low)
    return [step * count for count in range(math.ceil((low - slack) / step), math.floor((high + slack) / step) + 1)]


def _labels(marks: Sequence[float]) -> list[str]:
    """Return the shortest labels that tell the marks apart."""
    digits = digits_for(marks, 4)
    return [number_as_text(mark, digits) for mark in marks]


def digits_for(numbers: Collection[float], least: int) -> int:
    """Return how many digits it takes to tell these numbers apart."""
    enough = (n for n in range(least, 17) if len({number_as_text(each, n) for each in numbers}) == len(numbers))
    return next(enough, 17)


def number_as_text(number: float, digits: int) -> str:
    if 1 <= abs(number) < 1e5 and abs(number - round(number)) < 1e-12:
        return f"{number:.0f}"
    return f"{number:.{digits}g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")
