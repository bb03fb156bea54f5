"""This module fetches what a worker's report refers to, before the rest of the driver hears of it."""

import functools
from collections.abc import Mapping
from concurrent.futures import Future

from ..backends.base import BatchLost, Disconnected, Reply
from ..blobs.store import Blob
from ..journal.base import Journal
from ..planning.dispatcher import Dispatcher
from ..protocol.batches import Report
from .checkpoints import Checkpoints
from .engine import Engine
from .mailbox import Mailbox
from .receiver import Receiver
from .supplies import Supplies


class Fetcher:
    """The fetcher gets all news from the engine first, and drops what comes too late.

    Large results may stay on the engine. But an exception and a checkpoint always come to the client, and with a
    journal every result does.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        engine: Engine,
        journal: Journal,
        checkpoints: Checkpoints,
        supplies: Supplies,
        receiver: Receiver,
        mailbox: Mailbox,
    ) -> None:
        self._dispatcher, self._engine, self._journal, self._checkpoints = dispatcher, engine, journal, checkpoints
        self._supplies, self._receiver, self._mailbox = supplies, receiver, mailbox

    def reported(self, name: str, data: bytes) -> None:
        """Take news of a batch that still runs."""
        batch, report = self._dispatcher.find(name), Report.decode(data)
        if report.saved:
            self._checkpoints.reported(batch, report.saved)
        if batch:
            self._receiver.take(batch, report._replace(saved=None), {}, {})

    def landed(self, name: str, future: Future[Reply] | Exception) -> None:
        """Take the last news of a batch: its reply, or why it has none."""
        batch, reply = self._dispatcher.find(name), _reply_or_error(future)
        if isinstance(reply, Exception):
            if batch:
                self._receiver.take_error(batch, reply)
            return
        # They are adopted even if the reply is late or repeated, because dropping them is what frees them.
        blobs = {}
        for blob_name, reference in reply.blobs.items():
            blobs[blob_name] = self._engine.store.adopt(blob_name)
            blobs[blob_name].reference = reference
        if not batch:
            return
        report = Report.decode(reply.data)
        if blobs or (report.outcome and report.outcome.wanted):
            then = functools.partial(self._fetched, name, report, blobs)
            self._mailbox.defer(functools.partial(self._fetch, report, blobs), then)
        else:
            self._receiver.take(batch, report, {}, {})

    def _fetched(
        self, name: str, report: Report, blobs: Mapping[str, Blob], answer: Mapping[str, str | None] | Exception
    ) -> None:
        if not (batch := self._dispatcher.find(name)):
            return
        if report.saved:
            self._checkpoints.arrived(batch, report.saved, blobs[report.saved.blob])
        if isinstance(answer, Exception):
            self._receiver.take_error(batch, answer)
        else:
            self._receiver.take(batch, report, blobs, answer)

    def _fetch(self, report: Report, blobs: Mapping[str, Blob]) -> Mapping[str, str | None] | Exception:
        """Return the checksums of the results that the journal has copied, or the error. This is for a helper."""
        if report.saved:
            self._checkpoints.bring_last(blobs[report.saved.blob])
        if not (outcome := report.outcome):
            return {}
        self._supplies.copy_packages(outcome.wanted)
        made = [
            (blobs[name], position in outcome.failed) for position, names in outcome.blobs.items() for name in names
        ]
        try:
            for blob, is_exception in made:
                blob.look_on_disk()
                if is_exception or self._journal.keeps_results:
                    self._engine.bring(blob)
        except (BatchLost, Disconnected) as error:
            return error
        return self._journal.keep_files([blob for blob, is_exception in made if not is_exception])


def _reply_or_error(future: Future[Reply] | Exception) -> Reply | Exception:
    try:
        return future if isinstance(future, Exception) else future.result()
    except Exception as error:
        return error
