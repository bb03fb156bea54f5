"""This module packs the values of a column: many to a pickle where no task could tell, and otherwise one by one."""

import functools
import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from ..blobs.spill import SpillRef
from ..blobs.store import Blob
from ..errors import PackError
from ..packing import context
from ..packing.inspection.disjoint import are_disjoint
from ..packing.inspection.sharing import SharedState
from ..packing.parts import Packed
from ..packing.pickler import Roots
from ..packing.refusals.arguments import may_be_meant_to_be_shared
from ..packing.tables import as_table
from ..protocol.batches import encode
from ..protocol.cells import SCALARS, is_atom
from ..protocol.requests import Slot
from ..system.files import size_of
from ..work.calls import LazyColumn
from ..work.environment import WorkerEnvironment
from ..work.nodes import ArgumentChunk, ChunkKind, Column, DataColumn
from .packer import (
    INLINE_ARGUMENT,
    CellMaker,
    FunctionReach,
    Packer,
    argument_name,
    check_numbers,
    has_dependencies,
    pack_arguments,
    refuse_shared_tools,
)

# A task that goes alone takes its whole chunk along, so chunks are small.
_CHUNK_BYTES = 24 << 10
_FIRST_ROWS, _MOST_ROWS = 16, 2048
_TOO_LONG_TO_EXPAND = 2_000_000

# A chunk's `tags` and `former_tags`.
_Tags = tuple[SpillRef | None, SpillRef | None]


class NeedsWholeCalls(PackError):
    """A row must travel in one pickle with its function and all its other arguments."""


class FunctionColumn:
    """This says which column of an array brings the function along with its rows. At most one may."""

    def __init__(self, *, function_is_argument: bool) -> None:
        # None while no column does. If the function is an argument of the rows' common call, none may.
        self.position = -1 if function_is_argument else None


class RowPacker:
    """A row packer packs one column of one array into chunks, in order of its rows."""

    def __init__(
        self,
        packer: Packer,
        fn: Callable[..., Any],
        position: int,
        name: str,
        environment: WorkerEnvironment,
        function_column: FunctionColumn,
    ) -> None:
        self._function_column = function_column
        self._environment = environment
        self._packer, self._fn, self._position, self._name = packer, fn, position, name
        self._spill, self._keyer = packer.store.spill, packer.keyer
        self._next_row = 0
        self._rows_per_chunk = _FIRST_ROWS
        # Whether each row is a whole call, and whether the caller can start again with such rows.
        self.holds_calls = self.can_start_again = False
        # Whether any row has had something in common with the function or with a class.
        self.has_shared_state = False
        # How many tasks get each row: none, if the rows are packed only for their keys.
        self.tasks = 1
        # With a journal, this is told of the column's position and of the rows that have been packed.
        self.on_rows: Callable[[int, Sequence[Any]], object] | None = None

    @functools.cached_property
    def _reach(self) -> FunctionReach | None:
        return self._packer.reach(self._fn, self._environment)

    def column(self, values: Iterable[Any], most: int | None) -> Column:
        """Return a column of the first `most` values, or of all."""
        if type(values) in (list, tuple) or _is_plain_array(values):
            return DataColumn(self.chunks(values[:most]))  # type: ignore[index]
        if lazy := self._lazy(values):
            return lazy
        if isinstance(values, Collection) and not isinstance(values, Iterator) and len(values) < _TOO_LONG_TO_EXPAND:
            return DataColumn(self.chunks(list(itertools.islice(values, most))))
        chunks: list[ArgumentChunk] = []
        pack_in_step(zip(itertools.islice(values, most)), [self], [chunks])
        return DataColumn(chunks)

    def chunks(self, rows: Sequence[Any]) -> list[ArgumentChunk]:
        chunks: list[ArgumentChunk] = []
        position = 0
        while position < len(rows):
            some = rows[position : position + self._rows_per_chunk]
            made = self._together(some)
            if made is None and len(some) > self._rows_per_chunk:
                continue
            chunks += [made] if made else self._apart(some)
            position += len(some)
        if self.on_rows:
            self.on_rows(self._position, rows)
        return chunks

    def _lazy(self, values: Any) -> Column | None:
        if not isinstance(values, Sequence) or len(values) < _TOO_LONG_TO_EXPAND:
            return None
        packed = pack_arguments(values, lambda: [(argument_name(self._fn, self._position), values)])
        if packed.buffers or size_of(packed.pieces) > len(values) // 10 or has_dependencies(packed):
            return None
        maker = CellMaker(self._packer)
        keyer = self._keyer
        key = keyer.keys.of_arguments(values, self._name) if keyer else b""
        former_keys = keyer.former.of_sequence(values, self._name) if keyer and keyer.former else {}
        return LazyColumn(len(values), maker.cell(packed), maker.blobs, maker.leases, key, former_keys)

    def _together(self, rows: Sequence[Any]) -> ArgumentChunk | None:
        """Return one chunk for all the rows, or None if they must go apart or were too many."""
        kinds = set() if _is_plain_array(rows) else set(map(type, rows))
        scalars = bool(kinds) and kinds <= SCALARS
        # No rule applies to these, and they lead to no code or state.
        if scalars and not context.number_checks and len(cell := encode(rows)) < INLINE_ARGUMENT:
            self._learn_size(len(rows), len(cell))
            maker = CellMaker(self._packer)
            maker.weight = len(cell)
            return self._chunk(
                len(rows), ChunkKind.TOGETHER, self._spill.keep_cell(cell), maker, self._tags(rows, kinds)
            )
        if any(map(may_be_meant_to_be_shared, kinds)):
            return None
        table = as_table(rows, *kinds) if len(kinds) == 1 else None
        if not (table or scalars or not kinds or are_disjoint(rows)):
            return None
        packed, shared_state = self._pack(table or rows, rows, self._roots(rows))
        # A worker looks at all the generators that it holds after each task, so those are rebuilt one row at a time.
        if shared_state is not SharedState.NONE or has_dependencies(packed) or packed.generators:
            return None
        size = size_of([*packed.pieces, *packed.buffers])
        self._learn_size(len(rows), size)
        if size >= INLINE_ARGUMENT and len(rows) > 1:
            return None
        maker = CellMaker(self._packer, self.tasks)
        content = self._spill.keep_cell(maker.cell(packed))
        return self._chunk(len(rows), ChunkKind.TOGETHER, content, maker, self._tags(rows, kinds))

    def _learn_size(self, count: int, size: int) -> None:
        fitting = max(1, min(_MOST_ROWS, count * _CHUNK_BYTES // size))
        if count >= min(self._rows_per_chunk, _FIRST_ROWS) or fitting < count:
            self._rows_per_chunk = fitting

    def _apart(self, rows: Sequence[Any]) -> list[ArgumentChunk]:
        chunks: list[ArgumentChunk] = []
        shared = CellMaker(self._packer, self.tasks)
        cells: list[Any] = []
        pending: list[Any] = []
        row_blobs: list[Sequence[Blob]] = []

        def flush() -> None:
            nonlocal shared
            if cells:
                kept = self._spill.keep(encode(cells))
                tags = self._tags(pending, {object})
                chunks.append(self._chunk(len(cells), ChunkKind.APART, kept, shared, tags, row_blobs[:]))
                shared = CellMaker(self._packer, self.tasks)
                cells.clear()
                pending.clear()
                row_blobs.clear()

        if context.number_checks:
            check_numbers(self._fn, [(self._position, row) for row in rows])
        for row in rows:
            refuse_shared_tools(row, self._fn, self._position)
            roots = self._roots([row], len(cells))
            packed, shared_state = (None, SharedState.NONE) if is_atom(row) else self._pack(row, [row], roots)
            if shared_state is SharedState.CLASSES:
                packed = pack_arguments(row, roots, whole=True)
            if needs_function := shared_state >= SharedState.STATE:
                packed = pack_arguments((self._fn, row), roots, whole=True)
                self._packer.warn_if_heavy(self._name, packed)
            if packed and (needs_function or has_dependencies(packed)):
                flush()
                own = CellMaker(self._packer, self.tasks)
                content = self._spill.keep_cell(own.cell(packed))
                tags = self._tags_of_one(row, needs_function)
                chunks.append(
                    self._chunk(1, ChunkKind.WITH_FUNCTION if needs_function else ChunkKind.BOUND, content, own, tags)
                )
                continue
            before = len(shared.blobs)
            cells.append(shared.cell(packed) if packed else row)
            row_blobs.append(shared.blobs[before:] or ())
            pending.append(row)
            if shared.weight > 8 * _CHUNK_BYTES:
                flush()
        flush()
        self._rows_per_chunk = max(self._rows_per_chunk, min(256, 2 * len(rows)))
        return chunks

    def _roots(self, rows: Sequence[Any], skipped: int = 0) -> Roots:
        first = self._next_row + skipped

        def roots() -> list[tuple[str, object]]:
            name, named = functools.cache(functools.partial(argument_name, self._fn)), []
            for number, row in enumerate(rows, first):
                own = _arguments_of(row, self._fn) if self.holds_calls else [(self._position, row)]
                named += [(f"{name(slot)} of task {number}", value) for slot, value in own]
            return named

        return roots

    def _pack(self, obj: object, rows: Sequence[Any], roots: Roots) -> tuple[Packed, SharedState]:
        packed = pack_arguments(obj, roots, whole=self.holds_calls)
        is_plain = not (packed.externals or packed.callables or packed.single_use) and _is_plain_array(rows)
        if self.holds_calls:
            self._packer.warn_if_heavy(self._name, packed)
        if self.holds_calls or is_plain or not self._reach:
            return packed, SharedState.NONE
        shared_state = CellMaker(self._packer).shared_state(self._reach, packed, rows)
        self.has_shared_state |= shared_state is not SharedState.NONE
        if shared_state < SharedState.STATE:
            return packed, shared_state
        # Only one of a task's arguments can bring the function.
        is_taken = self._function_column.position not in (None, self._position)
        if is_taken or (shared_state is SharedState.IDENTITY and self.can_start_again):
            raise NeedsWholeCalls(
                "it and another argument each have state in common with the function, and are packed apart",
                "Pass both as lists, or submit each task by itself",
                roots()[0][0],
            )
        self._function_column.position = self._position
        return packed, shared_state

    def _chunk(
        self,
        count: int,
        form: ChunkKind,
        content: Any,
        maker: CellMaker,
        tags: _Tags,
        row_blobs: Sequence[Sequence[Blob]] = (),
    ) -> ArgumentChunk:
        first, self._next_row = self._next_row, self._next_row + count
        blobs = (row_blobs or [maker.blobs]) if maker.blobs else ()
        return ArgumentChunk(
            first, self._next_row, form, content, maker.inputs, blobs, maker.leases, maker.weight / count, *tags
        )

    def _tags(self, rows: Sequence[Any], kinds: set[type]) -> _Tags:
        if not (keyer := self._keyer):
            return None, None
        tags = keyer.of_rows(rows, kinds, self._name, self._position, self.holds_calls)
        return self._keep(tags), self._keep(keyer.former.of_rows(rows, kinds, self._name)) if keyer.former else None

    def _tags_of_one(self, row: Any, needs_function: bool) -> _Tags:
        """Return the tags of a row that may hold futures."""
        if not (keyer := self._keyer):
            return None, None
        function = self._fn if needs_function else None
        tag = keyer.of_row(row, self._name, self._position, self.holds_calls, function)
        return self._keep([tag]), self._keep(keyer.former.of_row(row, self._name, function)) if keyer.former else None

    def _keep(self, tags: object) -> SpillRef:
        return self._spill.keep(encode(tags))


def _arguments_of(call: "functools.partial[Any]", fn: object) -> list[tuple[Slot, object]]:
    """Return a whole call's own arguments. A partial of a partial is one partial, with the arguments of both."""
    bound = len(fn.args) if type(fn) is functools.partial and call.func is not fn else 0
    return [*enumerate(call.args[bound:]), *call.keywords.items()]


def _cannot_change(value: object) -> bool:
    return is_atom(value) or (type(value) is tuple and len(value) < 32 and all(map(is_atom, value)))


def _is_plain_array(values: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and type(values) is numpy.ndarray and not values.dtype.hasobject


def pack_in_step(rows: Iterator[tuple[Any, ...]], packers: list[RowPacker], columns: list[list[ArgumentChunk]]) -> None:
    """Add the rows' values to their columns. After an error, the columns hold the whole rows before it."""
    for group in _settled_groups(rows):
        made = [packer.chunks(values) for packer, values in zip(packers, zip(*group, strict=True), strict=True)]
        for column, chunks in zip(columns, made, strict=True):
            column += chunks


def _settled_groups(rows: Iterator[tuple[Any, ...]]) -> Iterator[list[tuple[Any, ...]]]:
    """Yield groups of rows that can wait to be packed together.

    A generator may hand out one object again and again, changed. So a row that holds anything mutable ends its group,
    and is packed before the next is read.
    """
    group: list[tuple[Any, ...]] = []
    try:
        for row in rows:
            group.append(row)
            if len(group) == _MOST_ROWS or not (all(map(is_atom, row)) or all(map(_cannot_change, row))):
                full, group = group, []
                yield full
    except Exception:
        if group:
            yield group
        raise
    if group:
        yield group
