"""This module brings each task's latest checkpoint to the client, where no worker can lose it.

A worker either names a blob that the client can reach, or sends the checkpoint in parts within its reports.
"""

import contextlib
import functools
import os

from ..backends.base import BatchLost, Disconnected
from ..blobs.store import Blob, BlobStore
from ..journal.base import Journal
from ..planning.batches import OUT, BatchRecord
from ..protocol.batches import Saved
from .engine import Engine
from .mailbox import Mailbox

_WRITING_SECONDS = 10


class Checkpoints:
    """This gives the checkpoints that workers report to their tasks and the journal. One thread does the writing."""

    def __init__(self, engine: Engine, journal: Journal, store: BlobStore, mailbox: Mailbox) -> None:
        self._engine, self._journal, self._store, self._mailbox = engine, journal, store, mailbox
        self._writer = mailbox.threads("checkpoints", 1)
        # By batch: its latest checkpoint that has not arrived. One at a time is fetched for each, so a task that saves
        # faster than that skips some.
        self._wanted: dict[BatchRecord, tuple[Saved, Blob]] = {}

    def reported(self, batch: BatchRecord | None, saved: Saved) -> None:
        # It is adopted even if it is late, because dropping it is what removes it.
        blob = self._store.adopt(saved.blob) if saved.data is None else None
        if not batch or saved.serial <= batch.saved:
            return
        if not blob:
            self._add_part(batch, saved)
        elif batch not in self._wanted:
            self._wanted[batch] = saved, blob
            self._fetch(batch)
        elif self._wanted[batch][0].serial < saved.serial:
            self._wanted[batch] = saved, blob

    def arrived(self, batch: BatchRecord, saved: Saved, blob: Blob) -> None:
        if batch.state in OUT and blob.on_disk and saved.serial > batch.saved and batch.is_open(saved.row):
            batch.saved, span = saved.serial, batch.span_at(saved.row)
            self._journal.record_checkpoint(span, blob, batch.name)
            span.node.keep_checkpoint(span.start, blob)

    def _fetch(self, batch: BatchRecord) -> None:
        saved, blob = self._wanted[batch]
        then = functools.partial(self._fetched, batch, saved)
        self._mailbox.defer(functools.partial(self._bring, blob), then, self._writer)

    def _fetched(self, batch: BatchRecord, saved: Saved, blob: Blob) -> None:
        self.arrived(batch, saved, blob)
        if self._wanted[batch][0] is saved or batch.state not in OUT:
            del self._wanted[batch]
        else:
            self._fetch(batch)

    def _add_part(self, batch: BatchRecord, part: Saved) -> None:
        """Have a part written. Parts may be lost, repeated or out of order, and only the latest checkpoint counts."""
        if not batch.arriving or batch.arriving[0] < part.serial:
            batch.arriving = part.serial, self._store.adopt(f"{part.blob}-copy"), {}
        serial, blob, lengths = batch.arriving
        if serial == part.serial and part.offset not in lengths:
            lengths[part.offset] = len(part.data or b"")
            write = functools.partial(_write_part, blob, part, is_last=sum(lengths.values()) == part.size)
            self._mailbox.defer(write, functools.partial(self.arrived, batch, part._replace(data=None)), self._writer)

    # In other threads

    def bring_last(self, blob: Blob) -> None:
        """Bring the checkpoint of a batch that has ended. If it came in reports, the driver must hear of that first."""
        if not self._bring(blob).on_disk:
            self._writer.wait_until_idle(_WRITING_SECONDS)

    def _bring(self, blob: Blob) -> Blob:
        blob.look_on_disk()
        with contextlib.suppress(BatchLost, Disconnected):  # Its worker is gone, so an earlier checkpoint has to do.
            self._engine.bring(blob)
        return blob


def _write_part(blob: Blob, part: Saved, *, is_last: bool) -> Blob:
    with open(os.open(blob.path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.seek(part.offset)
        file.write(part.data or b"")
    if is_last:
        blob.look_on_disk()
    return blob
