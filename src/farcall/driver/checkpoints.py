"""Brings each task's latest checkpoint to the client, where no worker can lose it."""

import functools
import os
import threading

from ..backends.base import BatchLost, Disconnected
from ..blobs.store import Blob, BlobStore
from ..journal.base import Journal
from ..protocol.batches import Saved
from ..system.threads import Threads
from ..work.flights import Flight
from .engine import Engine
from .events import CheckpointArrived, Post
from .flights import Flights

_WRITING_SECONDS = 10


class Checkpoints:
    """Takes the checkpoints that workers report, and gives each to its task and the journal. `writer` is one thread."""

    def __init__(
        self, flights: Flights, engine: Engine, journal: Journal, store: BlobStore, writer: Threads, post: Post
    ) -> None:
        self._flights, self._engine, self._journal, self._store = flights, engine, journal, store
        self._writer, self._post = writer, post
        # The latest checkpoint of each batch that the writer is yet to bring. A later one takes its turn.
        self._wanted: dict[Flight, tuple[Saved, Blob]] = {}
        self._lock = threading.Lock()

    def reported(self, flight: Flight | None, saved: Saved) -> None:
        if saved.data is None:
            # Adopted even if it is late, because dropping it is what removes it.
            blob = self._store.adopt(saved.blob)
            if flight and saved.serial > flight.saved:
                self._want(flight, saved, blob)
        elif flight and saved.serial > flight.saved:
            self._writer.run(functools.partial(self._write, flight, saved))

    def arrived(self, flight: Flight, saved: Saved, blob: Blob) -> None:
        assignment = flight.assignment
        if flight in self._flights and saved.serial > flight.saved and saved.row >= assignment.settled:
            flight.saved, span = saved.serial, assignment.span_at(saved.row)
            work = span.node.work
            self._journal.record_checkpoint(span, blob, flight.name)
            work.keep_checkpoint(span.start, blob)

    def _want(self, flight: Flight, saved: Saved, blob: Blob) -> None:
        with self._lock:
            waiting = self._wanted.get(flight)
            if not waiting or waiting[0].serial < saved.serial:
                self._wanted[flight] = saved, blob
        if not waiting:
            self._writer.run(functools.partial(self._bring, flight))

    # In other threads

    def bring(self, blob: Blob) -> bool:
        """If its worker is gone already, an earlier checkpoint has to do."""
        blob.look_on_disk()
        try:
            self._engine.bring(blob)
        except (BatchLost, Disconnected):
            return False
        return True

    def bring_last(self, blob: Blob) -> bool:
        """Of a batch that has ended. If it came in reports instead, the driver must hear of that first."""
        if not (is_here := self.bring(blob)):
            self._writer.wait_until_idle(_WRITING_SECONDS)
        return is_here

    def _bring(self, flight: Flight) -> None:
        with self._lock:
            saved, blob = self._wanted.pop(flight)
        if self.bring(blob):
            self._post(CheckpointArrived(flight, saved, blob))

    def _write(self, flight: Flight, part: Saved) -> None:
        """Parts may be lost, repeated or out of order. Only the latest checkpoint is put together."""
        assert part.data is not None
        if not flight.arriving or flight.arriving[0] < part.serial:
            flight.arriving = part.serial, self._store.adopt(f"{part.blob}-copy"), {}
        serial, blob, lengths = flight.arriving
        if serial > part.serial or part.offset in lengths:
            return
        with open(os.open(blob.path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(part.offset)
            file.write(part.data)
        lengths[part.offset] = len(part.data)
        if sum(lengths.values()) == part.size:
            blob.look_on_disk()
            self._post(CheckpointArrived(flight, part._replace(data=None), blob))
