"""Chores that take the disk or the network: writing out what is over the budget, and fetching results."""

import functools
from collections.abc import Callable, Sequence

from ..backends.base import BatchLost, Disconnected
from ..blobs.shelf import Shelf
from ..blobs.store import Blob, BlobStore
from ..errors import BackendError
from ..planning.nodes import Rows, Task
from ..system.threads import Threads
from ..work.nodes import Node
from .engine import Engine
from .events import BroughtHome, Post, ResultLost, Woken
from .retention import Retention

# With more than this waiting to be written, no batch is sent.
_MOST_OVERDUE = 32 << 20


class Housekeeper:
    """`let_go` drops what the packer has not used lately. That can run the user's finalizers, so a helper calls it."""

    def __init__(
        self,
        engine: Engine,
        retention: Retention,
        store: BlobStore,
        shelf: Shelf,
        let_go: Callable[[], object],
        helpers: Threads,
        post: Post,
    ) -> None:
        self._engine, self._retention, self._store, self._shelf = engine, retention, store, shelf
        self._let_go, self._helpers, self._post = let_go, helpers, post
        self._writing = self._letting_go = False
        self._fetches = 0
        # Why a result that a user can reach will not outlive the engine.
        self.failure: BackendError | None = None

    @property
    def is_behind(self) -> bool:
        return self._shelf.overdue_bytes > _MOST_OVERDUE

    def catch_up(self) -> None:
        if self._shelf.overdue_bytes and not self._writing:
            self._writing = True
            self._helpers.run(self._write)
        if nodes := self._retention.wanted_home:
            self._retention.wanted_home = []
            self._begin_fetching([blob for node in nodes for blob in node.work.result_blobs()], nodes)

    def tick(self) -> None:
        if not self._letting_go:
            self._letting_go = True
            self._helpers.run(self._drop_unused)

    def everything_is_home(self) -> bool:
        """Futures and arrays outlive the engine, so the results that they can still reach are fetched."""
        if not self._fetches and (away := [blob for blob in self._store.all() if _is_away(blob)]):
            self._begin_fetching(away, ())
        return not self._fetches

    def brought_home(self, nodes: Sequence[Node]) -> None:
        self._fetches -= 1
        for node in nodes:
            self._retention.brought_home(node)

    def _begin_fetching(self, blobs: list[Blob], nodes: Sequence[Node]) -> None:
        self._fetches += 1
        self._helpers.run(functools.partial(self._fetch, blobs, nodes, self._engine.generation))

    # In a helper's thread

    def _write(self) -> None:
        self._shelf.write_overdue()
        self._writing = False
        self._post(Woken())

    def _drop_unused(self) -> None:
        self._let_go()
        self._letting_go = False

    def _fetch(self, blobs: list[Blob], nodes: Sequence[Node], generation: int) -> None:
        """With `nodes` it is only to save space, and what cannot be fetched may stay where it is."""
        while blobs:
            blob = blobs.pop()
            try:
                self._engine.bring(blob)
            except (BackendError, OSError) as error:
                if not nodes:
                    self._not_fetched(blob, generation, error)
        self._post(BroughtHome(nodes))

    def _not_fetched(self, blob: Blob, generation: int, error: Exception) -> None:
        assert blob.origin
        node, row = blob.origin[0](), blob.origin[1]
        blob.origin = None
        if node and isinstance(error, BatchLost | Disconnected):
            need = node if isinstance(node, Task) else Rows(node, range(row, row + 1))
            self._post(ResultLost(need, blob, generation, error, lambda: None))
        elif node:
            self.failure = BackendError(f"the result of {node.work.label(row)} was lost with the engine: {error}")


def _is_away(blob: Blob) -> bool:
    return bool(blob.origin and not blob.on_disk and blob.origin[0]())
