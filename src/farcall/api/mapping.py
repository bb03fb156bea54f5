"""This module implements `map`: an array whose results are freed as they are read, and which may be fed as it goes."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ..submitting.column_views import without_shared_views
from ..submitting.columns import FunctionColumn, RowPacker, pack_in_step
from ..submitting.generators import SEVERAL
from ..submitting.packer import identify
from ..work.nodes import ArgumentChunk, Column, DataColumn
from .arrays import Array
from .declaring import SubmitterConfig, make_stage, row_barriers
from .run import Run


def read_once(array: Array[Any], ordered: bool, deadline: float | None) -> Iterator[Any]:
    run, stage = array._run, array._stage
    try:
        for start, stop, values in array._in_order(deadline) if ordered else array._as_ended(deadline):
            yield from values
            stage.results.drop(start, stop)
        array._on_drop.detach()  # Nothing is left for the driver to free.
    except KeyboardInterrupt:
        run.mailbox.post(run.driver.canceller.stop, [stage])
        raise
    finally:
        if stage.results.ended.size < stage.size:
            run.mailbox.post(run.driver.canceller.discard, stage)


class Stream:
    """A stream is a `map` with a `buffersize`. At most that many items are between the iterables and the reader."""

    def __init__(
        self,
        run: Run,
        options: SubmitterConfig,
        fn: Callable[..., Any],
        iterables: Sequence[Iterable[Any]],
        buffersize: int,
        ordered: bool,
    ) -> None:
        self._run, self._buffersize, self._ordered = run, buffersize, ordered
        self._items: Iterator[tuple[Any, ...]] | None = without_shared_views(
            zip(*iterables, strict=False), [], identify(fn)[0]
        )
        self._error: Exception | None = None
        self._fed = self._read = 0
        columns: dict[int, Column] = {position: DataColumn() for position in range(len(iterables))}
        environment, shared = (options.environments or run.environments).current(), (None,) * len(columns)
        call = run.packer.call(fn, shared, {}, environment, SEVERAL)
        self._stage = make_stage(run, options, call, len(call.args) - len(shared), columns, 0, keep_order=not ordered)
        function_column = FunctionColumn(function_is_argument=len(call.args) > len(shared))
        self._stage.open = self._stage.tally.may_grow = True
        if run.has_orphans:
            run.check_spelling(self._stage, fn, len(iterables), ())
        seeds = options.seeds()
        self._streams = options.seeder().for_array(seeds, fn, {}, reuse=options.task.reuse).listed() if seeds else None
        self._stage.streams = self._streams
        make_packer = options.seeder().row_packer if seeds else RowPacker
        self._packers = [
            make_packer(run.packer, fn, position, self._stage.name, environment, function_column)
            for position in columns
        ]
        self._described = run.notebook.describe_array(fn, len(iterables), {}, {}) if run.notebook else None
        if self._described:
            self._stage.arguments = self._described.shared, []
            for packer in self._packers:
                packer.on_rows = self._described.add_rows
        run.mailbox.offer(run.driver.admission.add_stage, self._stage, [])
        self._array: Array[Any] = Array(run, self._stage)
        self._feed()
        if self._error and not self._fed:
            run.mailbox.post(run.driver.canceller.discard, self._stage)
            raise self._error

    def read(self, deadline: float | None) -> Iterator[Any]:
        run, results = self._run, self._stage.results
        try:
            while self._read < self._fed:
                if self._ordered:
                    runs = [(self._read, *self._array._next_in_order(self._read, deadline))]
                else:
                    with results.changed:
                        self._array._wait_until(lambda: results.order, deadline)
                        start, stop = results.order[:2]
                        del results.order[:2]
                    runs = self._array._runs(start, stop)  # type: ignore[assignment]
                for start, stop, values in runs:
                    yield from values
                    self._read += stop - start
                    run.mailbox.post(run.driver.retention.rows_read, self._stage, start, stop)
                    if self._streams:
                        self._streams.drop(start, stop)
                self._feed()
            if self._error:
                raise self._error
        except KeyboardInterrupt:
            run.mailbox.post(run.driver.canceller.stop, [self._stage])
            raise
        finally:
            run.mailbox.post(run.driver.canceller.discard, self._stage)

    def _feed(self) -> None:
        """Add items until the buffer is full. An error in that is raised after the results that come before it."""
        if self._items is None:
            return
        room = self._buffersize - (self._fed - self._read)
        chunks: list[list[ArgumentChunk]] = [[] for _ in self._packers]
        try:
            pack_in_step(itertools.islice(self._items, room), self._packers, chunks)
        except Exception as error:
            self._error = error
        size = chunks[0][-1].stop if chunks[0] else self._fed
        if size - self._fed < room:
            self._items, self._stage.tally.may_grow = None, False
        if size > self._fed:
            if self._streams:
                self._streams.extend_from(self._packers)
            if self._described and self._run.notebook:
                self._run.mailbox.post(self._run.notebook.add_pieces, self._stage, self._described.take())
            barriers = row_barriers(self._stage, itertools.chain(*chunks), size)
            try:
                self._run.mailbox.offer(self._run.driver.admission.grow_stage, self._stage, size, chunks, barriers)
            except RuntimeError as error:
                self._items, self._error = None, error
            else:
                self._fed = size
