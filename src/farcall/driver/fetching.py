"""This module fetches what a worker's report refers to, before the rest of the driver hears of it."""

import functools
from collections.abc import Mapping

from ..backends.base import BatchLost, Disconnected, Reply
from ..blobs.store import Blob
from ..journal.base import Journal
from ..planning.dispatcher import Dispatcher
from ..protocol.batches import Outcome, Report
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

    def landed(self, name: str, reply: Reply | Exception) -> None:
        """Take the last news of a batch."""
        if isinstance(reply, Exception):
            self._fetched(name, None, {}, reply)
            return
        # They are adopted even if the reply is late or repeated, because dropping them is what frees them.
        blobs = {}
        for blob_name, reference in reply.blobs.items():
            blobs[blob_name] = self._engine.store.adopt(blob_name)
            blobs[blob_name].reference = reference
        if not (batch := self._dispatcher.find(name)):
            return
        report = Report.decode(reply.data)
        if blobs or (report.outcome and report.outcome.wanted):
            then = functools.partial(self._fetched, name, report, blobs)
            self._mailbox.defer(functools.partial(self._fetch, report, blobs), then)
        else:
            self._receiver.take(batch, report, {}, {})

    def _fetched(
        self, name: str, report: Report | None, blobs: Mapping[str, Blob], answer: Mapping[str, str | None] | Exception
    ) -> None:
        if not (batch := self._dispatcher.find(name)):
            return
        if report and report.saved and blobs[report.saved.blob].on_disk:
            self._checkpoints.arrived(batch, report.saved, blobs[report.saved.blob])
        if isinstance(answer, Exception):
            self._receiver.take_error(batch, answer)
        elif report:
            self._receiver.take(batch, report, blobs, answer)

    # In a helper's thread

    def _fetch(self, report: Report, blobs: Mapping[str, Blob]) -> Mapping[str, str | None] | Exception:
        """Return the checksums of the results that the journal has copied, or the error if some are lost."""
        if report.saved:
            self._checkpoints.bring_last(blobs[report.saved.blob])
        try:
            return self._fetch_results(report.outcome, blobs) if report.outcome else {}
        except (BatchLost, Disconnected) as error:
            return error

    def _fetch_results(self, outcome: Outcome, blobs: Mapping[str, Blob]) -> Mapping[str, str | None]:
        self._supplies.copy_packages(outcome.wanted)
        for position, names in outcome.blobs.items():
            for name in names:
                blobs[name].look_on_disk()
                if position in outcome.failed or self._journal.keeps_results:
                    self._engine.bring(blobs[name])
        values = [name for position, names in outcome.blobs.items() if position not in outcome.failed for name in names]
        return self._journal.keep_files([blobs[name] for name in values])
