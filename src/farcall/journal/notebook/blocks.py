"""This module holds rows of a table as columns, and defines how those are stored. It is part of the journal's format.

A stored block is a JSON object with an entry for each column, which is one of
- `["same", field]` for one value in all rows, or `["each", [field, ...]]`;
- `["until", row, number, later]`: one number in the rows before that row, and another from there on;
- `["d", text]` or `["q", text]`: floats or integers of 8 bytes, little-endian, in Base64;
- `["index", index]`: integers that follow from the row's number, as `Index.as_data` gives them;
- `["names", name, size, index, ...]`: text such as "load[3]", or with a second index and a step, "load[2:5]".

A field is itself, or a list of its kind and its text, as in `["path", "out/3.h5"]`.
"""

import base64
import datetime
import decimal
import fractions
import itertools
import operator
import pathlib
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...work.expressions import index_from_data
from .spreading import Field, Fields, spread, spread_alike

_IN_JSON = {type(None), bool, int, float, str}
_PACKED = {float: "d", int: "q"}
_AS_TEXT = complex, decimal.Decimal, fractions.Fraction, datetime.date, datetime.datetime, datetime.time
_KINDS: dict[type, str] = {type(pathlib.Path()): "path", **{cls: cls.__name__ for cls in _AS_TEXT}}
_PARSERS: dict[str, Callable[[Any], Field]] = {
    kind: getattr(cls, "fromisoformat", cls) for cls, kind in _KINDS.items()
} | {"timedelta": lambda parts: datetime.timedelta(*parts)}


class RowBlock(NamedTuple):
    """A block is some consecutive rows that have the same columns."""

    size: int
    columns: dict[str, Sequence[Field]]

    def part(self, start: int, stop: int) -> "RowBlock":
        return RowBlock(stop - start, {name: values[start:stop] for name, values in self.columns.items()})

    def rows(self) -> Iterator[Fields]:
        names = itertools.repeat(tuple(self.columns))
        return map(dict, map(zip, names, zip(*self.columns.values(), strict=True)))


def blocks_of_values(name: str, values: Sequence[Any]) -> list[RowBlock]:
    """Return the blocks that hold these values, one to a row."""
    if len(values) > 1 and (columns := spread_alike(name, values)):
        return [RowBlock(len(values), columns)]
    return blocks_of_rows([spread(name, value) for value in values])


def blocks_of_rows(rows: Iterable[Fields]) -> list[RowBlock]:
    blocks = []
    for names, group in itertools.groupby(rows, tuple):
        alike = list(group)
        columns = zip(*map(dict.values, alike), strict=True)
        blocks.append(RowBlock(len(alike), dict(zip(names, columns, strict=True))))
    return blocks


def stored_column(values: Sequence[Field]) -> list[Any]:
    if all(map(operator.is_, values, itertools.repeat(values[0]))):
        return ["same", _stored_field(values[0])]
    kinds = set(map(type, values))
    if len(kinds) == 1 and (code := _PACKED.get(type(values[0]))):
        try:
            return [code, base64.b64encode(struct.pack(f"<{len(values)}{code}", *values)).decode()]
        except struct.error:
            pass  # An integer is too large.
    return ["each", values if kinds <= _IN_JSON else list(map(_stored_field, values))]


def _stored_field(field: Field) -> object:
    if type(field) is datetime.timedelta:
        return ["timedelta", [field.days, field.seconds, field.microseconds]]
    return field if type(field) in _IN_JSON else [_KINDS[type(field)], str(field)]


def _loaded_field(stored: Any) -> Field:
    return _PARSERS[stored[0]](stored[1]) if type(stored) is list else stored


def load_block(stored: dict[str, list[Any]], start: int, stop: int) -> RowBlock:
    """Return some rows of a stored block, which may stand for far more than would fit in memory."""
    columns = {name: _loaded_column(column, start, stop) for name, column in stored.items()}
    if any(len(values) != stop - start for values in columns.values()):
        raise ValueError("a column is too short")
    return RowBlock(stop - start, columns)


def _loaded_column(column: list[Any], start: int, stop: int) -> Sequence[Field]:
    match column:
        case ["same", field]:
            return [_loaded_field(field)] * (stop - start)
        case ["until", row, number, later]:
            before = max(0, min(row, stop) - start)
            return [number] * before + [later] * (stop - start - before)
        case ["each", fields]:
            some = fields[start:stop]
            return list(map(_loaded_field, some)) if list in set(map(type, some)) else some
        case ["d" | "q" as code, text]:
            return struct.unpack_from(f"<{stop - start}{code}", base64.b64decode(text), 8 * start)
        case ["index", index]:
            return index_from_data(index).values(start, stop)
        case ["names", name, _, index]:
            return [f"{name}[{row}]" for row in index_from_data(index).values(start, stop)]
        case ["names", name, size, low, high, step]:
            bounds = zip(*(index_from_data(index).values(start, stop) for index in (low, high)), strict=True)
            return [name_of_rows(name, range(max(0, first), max(0, min(last, size)), step)) for first, last in bounds]
    raise ValueError(f"a column of the kind {column[0]!r}")


def name_of_rows(stage: str, rows: Sequence[int]) -> str:
    """Return a name for a list of a stage's results, such as "load[2:5]"."""
    if isinstance(rows, range) and rows.step > 0:
        return f"{stage}[{rows.start}:{rows.stop}{f':{rows.step}' if rows.step > 1 else ''}]"
    return f"{stage}[{', '.join(map(str, rows[:8]))}{', ...' if len(rows) > 8 else ''}]"
