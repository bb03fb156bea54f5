"""Turns stored results into values, in the thread that asks for them."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..backends.base import BatchLost, Disconnected
from ..errors import BackendError
from ..planning.nodes import Rows, Stage, Task
from ..storage.shelf import unhold
from ..worker.cells import Cell, Decoder
from .results import Failed
from .work import StageWork, dependency_failed

if TYPE_CHECKING:
    from .driver import Driver

_MOST_RESTORES = 5


def error_of(work: StageWork, row: int, failed: Failed) -> BaseException:
    error: BaseException = failed.cause.error.error if failed.own else dependency_failed(work.label(row), failed.cause)
    return error


class Reader:
    def __init__(self, driver: "Driver") -> None:
        self._driver, self._store = driver, driver.store
        self.decode = Decoder(lambda name: _writable(driver.store[name].read())).decode

    def read(self, need: Task | Rows) -> Any:
        """The value of a task or row that has ended. If the engine lost it, it is computed again."""
        for _ in range(_MOST_RESTORES):
            cell, _keep_alive = self._cell(need)
            generation = self._driver.engine.generation
            try:
                for blob in self._store.of_cell(cell):
                    self._driver.engine.bring(blob)
            except (BatchLost, Disconnected) as error:
                self._driver.restore(need, blob, generation, error)
            else:
                return self.decode(cell)
        raise BackendError("the engine lost this result each time that it was computed")

    def blob_bytes(self, need: Task | Rows) -> int:
        """Roughly how much of the value is in blobs."""
        blobs = need.work.value_blobs if isinstance(need, Task) else self._store.of_cell(self._cell(need)[0])
        return sum(blob.size or 1 << 20 for blob in blobs)

    def run(self, stage: Stage, start: int, stop: int) -> tuple[int, Iterable[Any]]:
        """Where the rows that are stored with the ended row `start` stop, and their values."""
        results = stage.work.results
        with results.changed:
            failed, entry = results.failures.at(start), results.chunks.at(start)
            later = results.failures.overlapping(start, min(stop, entry[1])) if entry else ()
        if failed:
            raise error_of(stage.work, start, failed[2])
        stop = later[0][0] if later else min(stop, entry[1])
        if entry[2].page.blobs:
            return stop, (self.read(Rows(stage, range(row, row + 1))) for row in range(start, stop))
        cells = results.cells(start, stop, entry[2])
        return stop, cells if entry[2].page.plain else map(self.decode, cells)

    def _cell(self, need: Task | Rows) -> tuple[Cell, object]:
        if isinstance(need, Task):
            if need.cause:
                raise need.cause.error.error
            with self._driver.lock:
                value, blobs = need.work.value, need.work.value_blobs
            return unhold(value), blobs
        work, row = need.stage.work, need.indices[0]
        with work.results.changed:
            failed, entry = work.results.failures.at(row), work.results.chunks.at(row)
        if failed:
            raise error_of(work, row, failed[2])
        return work.results.cells(row, row + 1, entry[2])[0], entry


def _writable(data: bytes | bytearray) -> bytearray:
    return data if isinstance(data, bytearray) else bytearray(data)
