"""What the driver asks of a child, and how the child turns that into calls."""

import collections
import copy
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..packing.classes import last_filling
from .cells import Cell, Decoder, Definition

ONE, MANY, PLAIN, EARLIER, CELLS, ROWS, BOUND, SLICES, ITEMS = range(9)
# (ONE, cell), (MANY, cells), (PLAIN, values) or (EARLIER, position of a call in the same batch).
Input = tuple[int, Any]
# (PLAIN, values), (CELLS, cells), (BOUND, [(cell, inputs)]), (SLICES, (cells, plain, [slice])),
# (ROWS, (cell of a list, [(start, stop)])) or (ITEMS, (cell of a lazy sequence, indices)).
Part = tuple[int, Any]
Column = Sequence[Part]

# A position among the positional arguments, or a keyword.
Slot = int | str
# Positional and keyword arguments with gaps; cells of lists that fill gaps; gaps that inputs fill.
Arguments = tuple[tuple[Any, ...], dict[str, Any], Sequence[tuple[Sequence[Slot], Cell]], Sequence[tuple[Slot, int]]]
# A function's cell, whether it must be rebuilt for each task, the by-value classes within it,
# and whether their methods share variables with it.
Function = tuple[Cell, bool, tuple[Definition, ...], bool]
Call = tuple[Function, Arguments, Sequence[Input]]

_FUNCTIONS_KEPT = 256


class Request(NamedTuple):
    attempt: str
    bundles: Sequence[str]
    # Seconds after which no further task starts.
    box: float
    timed: bool
    # Whether the host is shown each row of an array. For the quickest tasks, that would be a third of the work.
    tracked: bool
    # Results below this size travel in the reply, and others as blobs.
    inline_limit: int
    calls: Sequence[Call]
    # For an array: its one call is made `count` times, with the columns in the given positions.
    columns: Sequence[tuple[int, Column]] | None
    count: int  # type: ignore[assignment]


class NotLoaded(Exception):
    """Its cause kept a task's function or arguments from being rebuilt."""


class Loader:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._functions: collections.OrderedDict[Cell, tuple[Callable[..., Any], object, list[object]]] = (
            collections.OrderedDict()
        )

    def function(self, function: Function) -> Callable[..., Any]:
        cell, single_use, classes, shares_with_classes = function
        # Loading another version of a class changes it in place, under the functions that use it.
        versions = [self._decoder.version(definition) for definition in classes] if classes else None
        known = self._functions.get(cell)
        if known and known[1] == versions and (not shares_with_classes or self._still_fills(classes, known[2])):
            self._functions.move_to_end(cell)
            return known[0]
        loaded: Callable[..., Any] = self._decoder.decode(cell)
        if not single_use:
            self._functions[cell] = loaded, versions, self._fillings(classes)
            if len(self._functions) > _FUNCTIONS_KEPT:
                self._functions.popitem(last=False)
        return loaded

    def _fillings(self, classes: Sequence[Definition]) -> list[object]:
        return [last_filling(self._decoder.define(definition)) for definition in classes]

    def _still_fills(self, classes: Sequence[Definition], fillings: list[object]) -> bool:
        """Another payload with one of the classes gives it methods that have that payload's globals."""
        return all(map(operator.is_, self._fillings(classes), fillings))

    def bind(self, call: Call, earlier: Sequence[Cell]) -> tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]:
        function, (args, kwargs, groups, direct), inputs = call
        try:
            loaded = self.function(function)
            if not groups and not direct:
                return loaded, args, kwargs
            values = [self._input(source, earlier) for source in inputs]
            filled = [(slot, values[position]) for slot, position in direct]
            for slots, cell in groups:
                filled += zip(slots, self._decoder.decode(cell, values), strict=True)
        except BaseException as error:
            raise NotLoaded from error
        positional, keywords = list(args), dict(kwargs)
        for slot, value in filled:
            if isinstance(slot, int):
                positional[slot] = value
            else:
                keywords[slot] = value
        return loaded, positional, keywords

    def _input(self, source: Input, earlier: Sequence[Cell]) -> Any:
        kind, content = source
        if kind == PLAIN:
            return list(content)
        if kind == MANY:
            return [self._decoder.decode(cell) for cell in content]
        return self._decoder.decode(earlier[content] if kind == EARLIER else content)

    def array(
        self, request: Request, unloadable: list[BaseException]
    ) -> tuple[Callable[..., Any], list[Iterable[Any]]]:
        """A function and the columns to map it over. A row that cannot be rebuilt leaves its error in `unloadable`."""
        assert request.columns
        call = request.calls[0]
        (_, single_use, *_), (_, kwargs, groups, direct), _ = call
        slots = [slot for slot, _ in request.columns]
        columns = [self._column(column, unloadable) for _, column in request.columns]
        if not (single_use or groups or direct):
            try:
                function = self.function(call[0])
            except BaseException as error:
                failure = error

                def refuse(*row: Any) -> Any:
                    raise NotLoaded from failure

                return refuse, columns
            return functools.partial(function, **kwargs) if kwargs else function, columns

        def with_own_arguments(*row: Any) -> Any:
            function, positional, keywords = self.bind(call, ())
            positional = list(positional)
            for slot, value in zip(slots, row, strict=True):
                positional[slot] = value
            return function(*positional, **keywords)

        return with_own_arguments, columns

    def _column(self, column: Column, unloadable: list[BaseException]) -> Iterable[Any]:
        return itertools.chain.from_iterable(self._part(part, unloadable) for part in column)

    def _part(self, part: Part, unloadable: list[BaseException]) -> Iterable[Any]:
        kind, content = part
        decode = self._decoder.decode
        values: Iterable[Any] = content
        if kind == CELLS:
            values = _guarded(decode, content, unloadable)
        elif kind == BOUND:
            values = _guarded(lambda row: decode(row[0], [self._input(i, ()) for i in row[1]]), content, unloadable)
        elif kind == SLICES:
            cells, plain, windows = content
            values = _guarded(
                lambda rows: self._input((PLAIN if plain else MANY, cells[rows]), ()), windows, unloadable
            )
        elif kind == ITEMS:
            sequence = functools.cache(lambda: decode(content[0]))
            values = _guarded(lambda index: copy.deepcopy(sequence()[index]), content[1], unloadable)
        elif kind == ROWS:
            cell, runs = content
            try:
                rows = decode(cell)
            except BaseException as error:
                return map(unloadable.append, itertools.repeat(error, sum(stop - start for start, stop in runs)))
            values = itertools.chain.from_iterable([rows[start:stop] for start, stop in runs])
        return values


def _guarded(load: Callable[[Any], Any], items: Iterable[Any], unloadable: list[BaseException]) -> Iterator[Any]:
    for item in items:
        try:
            loaded = [load(item)]
        except BaseException as error:
            unloadable.append(error)
            loaded = [None]
        yield loaded.pop()  # No reference stays here while the next row loads.
