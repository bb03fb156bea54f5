"""This module turns stored results into values, in the thread that asks for them."""

import threading
from collections.abc import Iterable
from typing import Any

from ..backends.base import BatchLost, Disconnected
from ..blobs.spill import load_cell
from ..blobs.store import Blob
from ..driver.loop import Driver
from ..errors import BackendError
from ..packing.parts import unpack
from ..protocol.cells import Cell
from ..work.failures import error_of
from ..work.nodes import Need, Node, Rows, Stage, Task
from ..work.results import ErrorCells, ResultChunk

_MOST_RESTORES = 5
_PATIENCE = 0.2
_ERRORS_AT_ONCE = 1024
_ONLY_PICKLES = frozenset({bytes})


def error_at(stage: Stage, row: int) -> BaseException | None:
    failed = stage.results.failure_at(row)
    if not failed:
        return None
    return with_arguments(error_of(stage.label(row), failed.causes.at(row), failed.own), stage, row)


def with_arguments(error: BaseException, node: Node, row: int) -> BaseException:
    """Add a note with a failed task's arguments, if a journal has them and the task's call was kept."""
    if node.tally.arguments_of and row in (node.failed_calls or ()):
        start = f"{node.label(row)} was called with "
        notes = getattr(error, "__notes__", [])
        lacks_note = type(notes) is list and not any(str(note).startswith(start) for note in notes)
        if lacks_note and (arguments := node.tally.arguments_of(node.number(row))):
            vars(error)["__notes__"] = [*notes, start + arguments]  # A frozen class refuses `add_note`.
    return error


class Reader:
    """The reader fetches what is still on the engine, and has the driver make again what the engine has lost."""

    def __init__(self, driver: Driver) -> None:
        self._mailbox, self._engine, self._store = driver.mailbox, driver.engine, driver.engine.store
        self._result_lost = driver.failures.result_lost

    def read(self, need: Need) -> Any:
        """Return the value of a task or row that has ended."""
        for _ in range(_MOST_RESTORES):
            cell, _keep_alive = self._cell(need)
            generation = self._engine.generation
            try:
                for blob in self._store.of_cell(cell):
                    self._engine.bring(blob)
            except (BatchLost, Disconnected) as error:
                self._restore(need, blob, generation, error)
            else:
                return self._store.decode(cell)
        raise BackendError("the engine lost this result each time that it was computed")

    def blob_bytes(self, need: Need) -> int:
        """Return roughly how much of a value is in blobs."""
        blobs = need.value_blobs if isinstance(need, Task) else self._store.of_cell(self._cell(need)[0])
        return sum(blob.size or 1 << 20 for blob in blobs)

    def run(self, stage: Stage, start: int, stop: int) -> tuple[int, Iterable[Any]]:
        """Return where the rows that are stored with the ended row `start` stop, and their values."""
        stop, chunk = _chunk_at(stage, start, stop)
        if chunk.page.blobs:
            return stop, (self.read(Rows(stage, range(row, row + 1))) for row in range(start, stop))
        if isinstance(chunk.page.cells, ErrorCells):
            stop = min(stop, start + _ERRORS_AT_ONCE)
        cells = chunk.cells(range(start, stop))
        if chunk.page.plain:
            return stop, cells
        return stop, map(unpack if _ONLY_PICKLES.issuperset(map(type, cells)) else self._store.decode, cells)

    def _cell(self, need: Need) -> tuple[Cell, object]:
        if isinstance(need, Task):
            if need.cause:
                raise need.cause.error
            with self._mailbox.lock:
                value, blobs = need.value, need.value_blobs
            return load_cell(value), blobs
        row = need.indices[0]
        _, chunk = _chunk_at(need.node, row, row + 1)
        return chunk.cells(range(row, row + 1))[0], chunk

    def _restore(self, need: Need, blob: Blob, generation: int, error: BackendError) -> None:
        done = threading.Event()
        self._mailbox.post(self._result_lost, need, blob, generation, error, done.set)
        while not done.wait(_PATIENCE):
            if self._mailbox.closed.is_set():
                raise BackendError(f"the result was on the engine, and the executor has stopped: {error}") from error


def _chunk_at(stage: Stage, start: int, stop: int) -> tuple[int, ResultChunk]:
    """Return where the good rows of an ended row's chunk stop, and the chunk. Raise if the row has failed."""
    results = stage.results
    with results.changed:
        entry, failed = results.chunks.at(start), results.failed.within(start, stop, most=1)
    if failed and failed[0][0] == start:
        raise error_at(stage, start)  # type: ignore[misc]
    assert entry
    return min(entry[1], failed[0][0] if failed else stop), entry[2]
