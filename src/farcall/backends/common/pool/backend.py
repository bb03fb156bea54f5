"""The back end of any scheduler that has a pool of jobs."""

from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ...base import Backend, Batch, Demand, Reply, Worker
from ..spool.client import Spool
from .pool import JobPool

# Each is a file that jobs list.
_SPARE_BATCHES = 1000


class PoolBackend(Backend):
    """Blobs go to the spool, and batches to the pool. A subclass opens and closes the two."""

    _spool: Spool
    _pool: JobPool
    puts_in_parallel = shares_slots = True

    @property
    def spare_batches(self) -> int:  # type: ignore[override]
        return _SPARE_BATCHES if self.outlives_client else 0

    def workers(self) -> Sequence[Worker]:
        return self._pool.workers()

    def waiting_for(self) -> str:
        return self._pool.waiting_for()

    def put(self, name: str, path: Path) -> Any:
        self._spool.put(name, path)
        return name

    def fetch(self, reference: Any, path: Path) -> None:
        self._spool.fetch(reference, path)

    def release(self, reference: Any) -> None:
        self._spool.release(reference)

    def submit(self, batch: Batch) -> "Future[Reply]":
        return self._pool.submit(batch)

    def demand(self, demands: Sequence[Demand]) -> None:
        self._pool.demand(demands)

    def cancel(self, attempt: str) -> None:
        self._pool.exchange.cancel(attempt)

    def recall(self, attempt: str) -> None:
        self._pool.exchange.recall(attempt)
