"""This module starts the driver's chores that take the disk or the network, and that no batch waits for."""

import functools
from collections.abc import Callable, Sequence

from ..backends.base import BatchLost, Disconnected
from ..blobs.store import Blob, BlobStore
from ..errors import BackendError
from ..work.nodes import Node, Rows, Task
from .engine import Engine
from .failure_handling import FailureHandling
from .mailbox import Mailbox
from .retention import Retention


class BackgroundIO:
    """This has helpers write out what is over the memory budget, and fetch results from the engine."""

    def __init__(
        self, engine: Engine, retention: Retention, failures: FailureHandling, store: BlobStore, mailbox: Mailbox
    ) -> None:
        self._engine, self._retention, self._failures = engine, retention, failures
        self._store, self._mailbox = store, mailbox
        self._chores: set[Callable[[], object]] = set()
        self._fetches = 0
        # Why a result that a user can reach will not outlive the engine.
        self.failure: BackendError | None = None

    def shorten_lineages(self) -> None:
        """Fetch the results that are smaller than what it takes to make them again."""
        nodes, self._retention.wanted_home = self._retention.wanted_home, []
        self._start_fetching([blob for node in nodes for blob in node.result_blobs()], nodes)

    def everything_is_home(self) -> bool:
        """Fetch all results that users can still reach, as futures outlive the engine. Say whether that is done."""
        if not self._fetches and (away := [blob for blob in self._store.all() if _is_away(blob)]):
            self._start_fetching(away, ())
        return not self._fetches

    def start(self, chore: Callable[[], object]) -> None:
        """Start a chore, unless it is under way."""
        if chore not in self._chores:
            self._chores.add(chore)
            self._mailbox.defer(chore, lambda _: self._chores.remove(chore))

    def _start_fetching(self, blobs: list[Blob], nodes: Sequence[Node]) -> None:
        self._fetches += 1
        then = functools.partial(self._fetched, nodes, self._engine.generation)
        self._mailbox.defer(functools.partial(self._fetch, blobs), then)

    def _fetch(self, blobs: list[Blob]) -> dict[Blob, Exception]:
        """Return those that could not be fetched. This is for a helper's thread."""
        errors: dict[Blob, Exception] = {}
        while blobs:  # Each is dropped at once, so that one which the user has dropped too is not kept for the rest.
            try:
                self._engine.bring(blob := blobs.pop())
            except (BackendError, OSError) as error:
                errors[blob] = error
        return errors

    def _fetched(self, nodes: Sequence[Node], generation: int, errors: dict[Blob, Exception]) -> None:
        """With `nodes` the fetch was only to save space, and what it could not get may stay where it is."""
        self._fetches -= 1
        for node in nodes:
            self._retention.brought_home(node)
        if not nodes:
            for blob, error in errors.items():
                self._not_fetched(blob, generation, error)

    def _not_fetched(self, blob: Blob, generation: int, error: Exception) -> None:
        assert blob.origin
        node, row, blob.origin = blob.origin[0](), blob.origin[1], None
        if node and isinstance(error, BatchLost | Disconnected):
            need = node if isinstance(node, Task) else Rows(node, range(row, row + 1))
            self._failures.result_lost(need, blob, generation, error, lambda: None)
        elif node:
            self.failure = BackendError(f"the result of {node.label(row)} was lost with the engine: {error}")


def _is_away(blob: Blob) -> bool:
    return bool(blob.origin and not blob.on_disk and blob.origin[0]())
