"""This module describes the arguments of calls. It runs in the thread that submits them, before they can change."""

import functools
import inspect
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ...packing.binding import unbind
from ...packing.inspection import nature
from ...protocol.requests import Slot
from ...work.calls import LazyColumn
from ...work.expressions import Index
from ...work.nodes import Column, Link, PackedCall
from .blocks import RowBlock, blocks_of_values
from .spreading import Fields, spread

# The columns that every row has. An argument with such a name gets "arg." before it.
OWN_COLUMNS = "task", "state", "result", "error", "seconds", "worker", "run"
_FUNCTIONS_KEPT = 256
_MOST_ROWS_IN_A_BLOCK = 4096


class Parameters:
    """These are the names under which a function's arguments are shown, and the fields of what is bound to it."""

    def __init__(self, fn: Callable[..., Any], count: int, given: Collection[str]) -> None:
        """Take a call with `count` positional arguments, and the `given` keywords."""
        function, args, keywords, _ = unbind(fn)
        self._names: list[str] = []
        if function is operator.call and args:  # An object that can be called, or a built-in method.
            function, self._names = args[0], ["self"]
        self._rest = "args"
        for parameter in _parameters_of(function, len(args) - len(self._names) + count, [*keywords, *given]):
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                self._names.append(parameter.name)
            elif parameter.kind is parameter.VAR_POSITIONAL:
                self._rest = parameter.name
        self._shift = len(args)
        # A call may give a bound keyword another value, so each argument's fields are kept apart.
        slots: list[tuple[Slot, object]] = [*enumerate(args, -len(args)), *keywords.items()]
        self._bound = {slot: spread(self.name(slot), value) for slot, value in slots}
        if self._names[:1] == ["self"] and list(self._bound.get(-len(args), ())) == ["self"]:
            del self._bound[-len(args)]  # It has no attributes to show.

    def name(self, slot: Slot) -> str:
        """Return the column of a keyword, or of a position among a call's own arguments."""
        if isinstance(slot, str):
            name = slot
        elif (position := slot + self._shift) < len(self._names):
            name = self._names[position]
        else:
            name = f"{self._rest}.{position - len(self._names)}"
        return f"arg.{name}" if name.partition(".")[0] in OWN_COLUMNS else name

    def fields(self, args: Mapping[int, object], keywords: Mapping[str, object]) -> Fields:
        """Return the fields of a call's arguments, and then of those that are bound to its function."""
        fields: Fields = {}
        slots: list[tuple[Slot, object]] = [*args.items(), *keywords.items()]
        for slot, value in slots:
            fields |= spread(self.name(slot), value)
        for slot, bound in self._bound.items():
            if slot not in keywords:
                fields |= bound
        return fields


def _parameters_of(function: Callable[..., Any], count: int, keywords: list[str]) -> list[inspect.Parameter]:
    if nature.is_worker_object(type(function)):  # Asking a `per_worker` would build it.
        return []
    try:
        signature = inspect.signature(function)
        try:
            signature.bind(*range(count), **dict.fromkeys(keywords))
        except TypeError:  # A decorator adds arguments of its own, so nobody knows which are the caller's.
            signature = inspect.signature(function, follow_wrapped=False)
        return list(signature.parameters.values())
    except Exception:  # Compiled functions often have no signature, and an object may raise anything.
        return []


# A call's fields. Atoms cannot change, so a call that has nothing else leaves the work to the journal's thread.
CallArguments = Fields | Parameters


class CallDescriber:
    """This describes the calls of `submit`, and remembers the parameters of their functions."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], Parameters] = {}

    def describe(
        self, fn: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any], call: PackedCall
    ) -> CallArguments:
        shape = (call.function.key, len(args), *keywords) if keywords else (call.function.key, len(args))
        if call.inputs and type(fn) is functools.partial:  # Its key does not say which futures are bound to it.
            parameters = Parameters(fn, len(args), keywords)
        elif (parameters := self._known.get(shape)) is None:  # type: ignore[assignment]
            if len(self._known) >= _FUNCTIONS_KEPT:
                self._known.clear()
            parameters = self._known[shape] = Parameters(fn, len(args), keywords)
        if call.groups or call.direct:
            return parameters.fields(dict(enumerate(args)), keywords)
        return parameters


class ColumnPiece(NamedTuple):
    """This is what one argument of an array is, from the row `start` on. A `Column` stands for all rows."""

    position: int
    start: int
    name: str
    content: RowBlock | Index | Link | str


class ArrayArguments:
    """These are the arguments of an array or a `map`: those that its rows share, and the columns as they are read."""

    def __init__(
        self, fn: Callable[..., Any], count: int, shared: Mapping[int, object], keywords: Mapping[str, object]
    ) -> None:
        self._parameters = Parameters(fn, count, keywords)
        self.shared = self._parameters.fields(shared, keywords)
        # By position: the pieces that have not been taken yet, and how many rows have come in all.
        self._pieces: dict[int, list[ColumnPiece]] = {}
        self._sizes: dict[int, int] = {}

    def add_rows(self, position: int, rows: Sequence[Any]) -> None:
        name, pieces = self._parameters.name(position), self._pieces.setdefault(position, [])
        is_numbers = nature.library_of(type(rows)) == "numpy" and rows.ndim == 1 and rows.dtype.kind in "biuf"  # type: ignore[attr-defined]
        for first in range(0, len(rows), _MOST_ROWS_IN_A_BLOCK):
            some: Any = rows[first : first + _MOST_ROWS_IN_A_BLOCK]
            for block in blocks_of_values(name, some.tolist() if is_numbers else some):
                start = self._sizes.get(position, 0)
                self._sizes[position] = start + block.size
                pieces.append(ColumnPiece(position, start, name, block))

    def add_column(self, position: int, column: Column, given: object) -> None:
        """Note a column whose values are not listed. Any other has come through `add_rows`."""
        if isinstance(column, Index | Link | LazyColumn):
            content = type(given).__name__ if isinstance(column, LazyColumn) else column
            self._pieces[position] = [ColumnPiece(position, 0, self._parameters.name(position), content)]

    def replace_rows(self, position: int, rows: Sequence[Any]) -> None:
        self._pieces[position], self._sizes[position] = [], 0
        self.add_rows(position, rows)

    def take(self) -> list[ColumnPiece]:
        """Return the pieces that have come since the last time."""
        taken, self._pieces = self._pieces, {}
        return [piece for pieces in taken.values() for piece in pieces]
