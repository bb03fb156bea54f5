"""Rebuilds the functions and arguments of a request.

Functions are kept from batch to batch, since loading one may import much. Arguments are rebuilt for each task, and only
just before it runs, so that each has its own copy and a batch holds one task's at a time.
"""

import collections
import copy
import functools
import gc
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...packing import residents
from ...packing.classes import last_filling
from ...packing.copying import many_copies, quick_copier
from ...packing.leases import ResidentKey
from ...protocol.cells import Cell, ClassDefinition, Decoder
from ...protocol.requests import (
    BoundRow,
    Call,
    Cells,
    ColumnPart,
    Columns,
    DependencyValue,
    Earlier,
    Function,
    LazyRows,
    PackedRows,
    Slices,
)

_FUNCTIONS_KEPT = 256


class NotLoaded(Exception):
    """A task's function or arguments could not be rebuilt. The exception's cause says why."""


class _WithFunction(NamedTuple):
    """A row that brings its own copy of the function."""

    load: Callable[[], tuple[Callable[..., Any], Any]]


class Loader:
    """Keeps functions from batch to batch, and makes arguments anew for each task."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self.decode = decoder, decoder.decode
        # Why no task can run here.
        self.failure: BaseException | None = None
        # Gives what to call in place of a task's function.
        self.wrap: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function
        self._functions: collections.OrderedDict[Function, tuple[Callable[..., Any], object, list[object]]] = (
            collections.OrderedDict()
        )

    def function(self, function: Function) -> Callable[..., Any]:
        """Return the callable for a function. It makes a new copy of its bound values for each call."""
        if function.bound is None and not self.failure:
            return self.wrap(self._code(function))
        loaded, copy_self = self._function_and_self(function)
        return (lambda *given, **named: loaded(copy_self(), *given, **named)) if copy_self else loaded

    def _function_and_self(self, function: Function) -> tuple[Callable[..., Any], Callable[[], Any] | None]:
        """Return the callable, and None. If its one bound value is quick to copy, return the bare function and the
        copier.
        """
        if self.failure:
            raise self.failure
        if function.bound is None:
            return self.wrap(self._code(function)), None
        code = self.wrap(self._code(function._replace(bound=None)))
        args, keywords = values = self.decode(function.bound)
        if len(args) == 1 and not keywords and (copy_self := quick_copier(args[0])):
            return code, copy_self
        return _with_bound_values(code, [values], lambda: self.decode(function.bound)), None

    def forget(self) -> None:
        self._functions.clear()

    def _code(self, function: Function) -> Callable[..., Any]:
        """Return a function without its bound values, from the cache if what it shares with its classes is still the
        same.
        """
        cell, single_use, classes, shares_with_classes, *_ = function
        # Loading another version of a class changes it in place, under the functions that use it.
        versions = [self._decoder.version(definition) for definition in classes] if classes else None
        known = self._functions.get(function)
        if known and known[1] == versions and (not shares_with_classes or self._still_fills(classes, known[2])):
            self._functions.move_to_end(function)
            return known[0]
        loaded: Callable[..., Any] = self._decoder.decode(cell)
        if not single_use:
            self._functions[function] = loaded, versions, self._fillings(classes)
            if len(self._functions) > _FUNCTIONS_KEPT:
                self._functions.popitem(last=False)
        return loaded

    def let_go(self, dropped: Sequence[ResidentKey]) -> None:
        """Free these `share` and `per_worker` objects, and the functions that hold them."""
        if freed := list(filter(residents.let_go, dropped)):
            for function in [function for function in self._functions if not function.worker_objects.isdisjoint(freed)]:
                del self._functions[function]
            gc.collect()

    def _fillings(self, classes: Sequence[ClassDefinition]) -> list[object]:
        return [last_filling(self._decoder.define(definition)) for definition in classes]

    def _still_fills(self, classes: Sequence[ClassDefinition], fillings: list[object]) -> bool:
        """Return whether the classes are as this function's payload left them. Another payload gives their methods its
        own globals.
        """
        return all(map(operator.is_, self._fillings(classes), fillings))

    def bind(self, call: Call, earlier: Sequence[Cell]) -> tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]:
        """Return the function, arguments and keywords of a call. `earlier` has the results of its batch so far."""
        function, args, kwargs, groups, direct, _, sources = call
        try:
            loaded = self.function(function)
            if not groups and not direct:
                return loaded, args, kwargs
            values = [self._value(source, earlier) for source in sources]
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

    def _value(self, source: DependencyValue, earlier: Sequence[Cell] = ()) -> Any:
        if isinstance(source, Cells):
            return list(source.cells if source.plain else map(self._decoder.decode, source.cells))
        return self._decoder.decode(earlier[source.position] if isinstance(source, Earlier) else source.cell)

    def array(
        self, call: Call, parts: Columns, size: int, unloadable: list[BaseException]
    ) -> tuple[Callable[..., Any], list[Iterable[Any]]]:
        """Return a function and the columns to map it over. A row that cannot be rebuilt leaves its error in
        `unloadable`.
        """
        slots = [slot for slot, _ in parts]
        columns = [self._column(column, unloadable) for _, column in parts]
        if any(type(part) is BoundRow and part.brings_function for _, column in parts for part in column):
            return functools.partial(self._call_row, call, slots), columns
        if not (call.function.single_use or call.groups or call.direct):
            try:
                function, copy_self = self._function_and_self(call.function)
                if copy_self:  # As a column, which spares each task a call that only passes arguments on.
                    columns.insert(0, many_copies(copy_self, size))
            except BaseException as error:
                failure = error

                def refuse(*row: Any) -> Any:
                    raise NotLoaded from failure

                return refuse, columns
            return functools.partial(function, **call.kwargs) if call.kwargs else function, columns

        return functools.partial(self._call_row, call, slots), columns

    def _call_row(self, call: Call, slots: Sequence[int], *row: Any) -> Any:
        """Call one row of an array for which the function or the shared arguments must be rebuilt each time."""
        function, positional, keywords = self.bind(call, ())
        positional = list(positional)
        for slot, value in zip(slots, row, strict=True):
            if type(value) is _WithFunction:
                try:  # Last, because whatever is loaded later may give its classes other globals.
                    function, value = value.load()
                except BaseException as error:
                    raise NotLoaded from error
                function = self.wrap(function)
            positional[slot] = value
        return function(*positional, **keywords)

    def _column(self, column: Sequence[ColumnPart], unloadable: list[BaseException]) -> Iterable[Any]:
        return itertools.chain.from_iterable(self._part(part, unloadable) for part in column)

    def _part(self, part: ColumnPart, unloadable: list[BaseException]) -> Iterable[Any]:
        """Return the values of some neighbouring rows of a column. Most are rebuilt only as they are asked for."""
        decode = self._decoder.decode
        match part:
            case Cells(cells, plain):
                return cells if plain else _guarded(decode, cells, unloadable)
            case BoundRow(cell, sources, brings_function):

                def load() -> Any:
                    return decode(cell, list(map(self._value, sources)))

                return [_WithFunction(load)] if brings_function else _guarded(operator.call, [load], unloadable)
            case Slices(cells, plain, starts, stops):
                slices = map(slice, starts, stops)
                if plain:
                    return map(cells.__getitem__, slices)
                return _guarded(lambda rows: list(map(decode, cells[rows])), slices, unloadable)
            case LazyRows(cell, indices):
                sequence = functools.cache(lambda: decode(cell))
                return _guarded(lambda index: copy.deepcopy(sequence()[index]), indices, unloadable)
            case PackedRows(cell, runs):
                try:
                    rows = decode(cell)
                except BaseException as error:
                    return map(unloadable.append, itertools.repeat(error, sum(stop - start for start, stop in runs)))
                return itertools.chain.from_iterable([rows[start:stop] for start, stop in runs])
        raise AssertionError(part)


def _with_bound_values(function: Callable[..., Any], unused: list[Any], load: Callable[[], Any]) -> Callable[..., Any]:
    """Return a function that calls `function` with a fresh copy of its bound values. `unused` holds the first copy."""
    args, keywords = unused[0]
    copy_values = quick_copier([list(args), keywords])
    del args, keywords

    def call(*given: Any, **named: Any) -> Any:
        try:
            if copy_values:
                args, keywords = copy_values()
            else:
                args, keywords = unused.pop() if unused else load()
        except BaseException as error:
            raise NotLoaded from error
        return function(*args, *given, **{**keywords, **named})

    return call


def _guarded(load: Callable[[Any], Any], items: Iterable[Any], unloadable: list[BaseException]) -> Iterator[Any]:
    """Yield each item, loaded. For one that fails, leave the error in `unloadable` and yield None."""
    for item in items:
        try:
            loaded = [load(item)]
        except BaseException as error:
            unloadable.append(error)
            loaded = [None]
        yield loaded.pop()  # No reference stays here while the next row loads.
