"""This module prepares batches to outlive the client, on an engine where they can."""

import collections
import math
from concurrent.futures import Future

from ..backends.base import Handover
from ..journal.base import Journal
from ..planning.batches import BatchRecord
from ..planning.dispatcher import Dispatcher
from ..protocol.resources import Amounts
from ..work.tally import Tally

# Each slot is given work for so many seconds ahead.
_NIGHT = 12 * 3600
# Shorter tasks are not sent ahead: they are better batched late, and no client is away for so short a time.
_LONG_TASK = 2.0
# Tasks of unknown length may turn out to be short, and each is a batch of its own.
_MOST_UNMEASURED = 256
_MOST_AT_ONCE = 100


class Handovers:
    """This gives each batch its `Handover`, and says how many more should be sent ahead of their turn."""

    def __init__(self, dispatcher: Dispatcher, journal: Journal) -> None:
        self._dispatcher, self._journal = dispatcher, journal
        # The batches that were handed over and are not known to be recorded, and how many of them each stage has.
        self._out: dict[BatchRecord, Future[None]] = {}
        self._counts: collections.Counter[Tally] = collections.Counter()

    def of(self, batch: BatchRecord) -> Handover:
        """Return the handover of a batch that is being submitted.

        It is spare if its stage can fill the workers without it. So a new stage does not wait behind a night's work.
        """
        tally, slots = batch.node.tally, self._dispatcher.windows.lane(batch.options.resources).slots
        is_spare = self._counts[tally] >= max(1, slots) and not (batch.was_queued or batch.options.is_limited)
        self._out[batch] = recorded = Future[None]()
        self._counts[tally] += 1
        return Handover(self._journal.describe(batch), recorded, is_spare)

    def settle(self) -> None:
        """Tell the engine of the batches that have left the table, whose replies it need keep no longer."""
        if ended := [batch for batch in self._out if batch.name not in self._dispatcher.batches]:
            for batch in ended:
                self._out.pop(batch).set_result(None)
            self._counts -= collections.Counter(batch.node.tally for batch in ended)

    def wanted(self, request: Amounts, most: int) -> int:
        """Return how many further batches of a request to send now, if the engine can hold `most` spare ones."""
        dispatcher, lane = self._dispatcher, self._dispatcher.windows.lane(request)
        out = dispatcher.out()
        own = [batch for batch in out if batch.options.resources == request]
        if not own or dispatcher.now < min(batch.since for batch in own) + _LONG_TASK:
            return 0
        seconds = [batch.node.pace.seconds if batch.node.pace.sample else batch.options.duration for batch in own]
        if 0 < seconds[-1] < _LONG_TASK:
            return 0
        spare = sum(not batch.holds_place for batch in out)
        mean = sum(seconds) / len(seconds)
        for_the_night = math.ceil(_NIGHT * max(1, lane.slots) / mean) if seconds[-1] else _MOST_UNMEASURED
        return min(for_the_night - sum(not batch.holds_place for batch in own), most - spare, _MOST_AT_ONCE)
