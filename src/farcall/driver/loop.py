"""The loop: it takes events, gives each to the part that it concerns, and then starts what can start."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import assert_never

from ..backends.base import Disconnected
from ..blobs.shelf import Shelf
from ..blobs.store import BlobStore
from ..errors import BackendError, FarcallError
from ..journal.base import Found, Journal, Writer
from ..planning.dispatcher import Dispatcher
from ..planning.nodes import Watch
from ..planning.windows import Windows
from ..system.event_log import log
from ..system.threads import Threads
from ..work.nodes import CallWork, Input, Node, StageWork, WorkGraph, WorkRows
from . import events
from .checkpoints import Checkpoints
from .engine import Engine
from .flights import Flights
from .gathering import Gatherer
from .housekeeping import Housekeeper
from .ledger import Ledger
from .losses import Losses
from .mailbox import Mailbox
from .overwritten import OverwrittenFiles
from .receiver import Receiver
from .retention import Retention
from .sender import Sender
from .status import Status
from .steering import Steering
from .stopping import by_number, stop

TICK_SECONDS = 0.2
# A tick looks at every live stage. With very many, ticks become rarer, and so stay a small share of the time.
_TICKS_SHARE = 0.05


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Driver:
    """Owns all state of a run, through these parts. None of them knows the driver."""

    mailbox: Mailbox
    graph: WorkGraph
    windows: Windows[CallWork, StageWork]
    dispatcher: Dispatcher[CallWork, StageWork]
    flights: Flights
    ledger: Ledger
    retention: Retention
    sender: Sender
    receiver: Receiver
    losses: Losses
    overwritten: OverwrittenFiles
    steering: Steering
    checkpoints: Checkpoints
    housekeeper: Housekeeper
    status: Status
    engine: Engine
    journal: Journal
    store: BlobStore
    shelf: Shelf
    callbacks: Threads
    clock: Callable[[], float]

    def __post_init__(self) -> None:
        self.aborted = self._cancel_unstarted = False
        self._next_tick = self.clock() + TICK_SECONDS

    def run(self) -> None:
        """Until the run has ended, well or not. No future or array is then left pending."""
        pause: float | None = 0
        try:
            while pause is not None:
                pause = self.turn(pause)
        except BaseException as error:
            self._abort(error)
        if self.aborted:
            self._wind_up()

    def turn(self, pause: float) -> float | None:
        """Wait at most `pause` for events. Returns how long the next turn may wait; None if there is to be none."""
        self._take_events(pause)
        if self.aborted:
            return None
        now = self.clock()
        if now >= self._next_tick:
            self._tick(now)
        # A reader that was just woken gets the interpreter sooner if there is nothing to look through.
        due = self._advance(now) if self._may_have_work() else None
        self.housekeeper.catch_up()
        if self.mailbox.closing and self._drained():
            return None
        return 0 if self.graph.busy else max(0, min(self._next_tick, due or self._next_tick) - now)

    def handle(self, event: events.Event) -> None:
        match event:
            case events.TaskAdded():
                self.ledger.add_task(event.task)
            case events.BatchLanded():
                self.receiver.landed(event.attempt, event.reply, self.clock())
            case events.ErrandAdded():
                self.ledger.add_errand(event.task)
            case events.Committed():
                self.overwritten.add_computed(event.ending)
                self.receiver.committed(event.ending)
            case events.BatchReported():
                self.receiver.reported(event.attempt, event.data, self.clock())
            case events.ResultsBrought():
                self.receiver.brought(event, self.clock())
            case events.BatchBuilt():
                self.sender.built(event.flight, event.payload, event.blob, self.clock())
            case events.Uploaded():
                self.sender.uploaded(event, self.clock())
            case events.BatchFailed():
                self.losses.batch_failed(event.attempt, event.error, self.clock())
            case events.StageAdded():
                self.ledger.add_stage(event.stage, event.gates)
            case events.StageGrown():
                self.ledger.grow_stage(event.stage, event.size, event.pieces, event.gates)
            case events.Recalled():
                self.overwritten.add(found for found in event.found if isinstance(found, Writer))
                self.ledger.reuse(self.journal.release(self.graph, event.found))
            case events.RowsWanted():
                if event.start in event.stage.blocked:
                    self.graph.urge(event.stage, event.start, min(event.stop, event.stage.size))
            case events.RowsWatched():
                self.graph.add(Watch([event.rows], event.then))
            case events.RowsRead():
                self.ledger.forget_rows(event.stage, event.start, event.stop)
            case events.Cancelled():
                self.ledger.cancel_task(event.task)
            case events.StopAsked():
                self._stop(event.targets)
                # Through the graph, so that the futures of rows, and of dependents, have ended by then.
                self.graph.add(Watch([], event.then))
            case events.TaskStopAsked():
                self._stop(by_number(self.ledger, event.stage, event.number))
            case events.CheckpointArrived():
                self.checkpoints.arrived(*event)
            case events.StageDiscarded():
                self.ledger.discard(event.stage)
            case events.Abandoned():
                if node := event.node():
                    self.retention.abandon(node)
            case events.BlobFreed():
                self.engine.release(event.reference, event.path if event.path.parent == self.store.folder else None)
            case events.ResultLost():
                self._restore(event)
            case events.BroughtHome():
                self.housekeeper.brought_home(event.nodes)
            case events.WorkersListed():
                self.status.workers_changed(self.engine.workers, event.workers)
                self.engine.set_workers(event)
                self.windows.resize(event.capacity)
                self.sender.review_avoided(self.clock())
                self.steering.health.forget_silent(self.clock())
            case events.PollEnded():
                self.engine.poll_ended(event.reconnected, self.clock())
                if event.error:
                    self.losses.disconnected(event.generation, event.error, self.clock())
            case events.ProgressAsked():
                self.status.tick(self.clock())
                event.then()
            case events.ShutdownAsked():
                self.mailbox.shut(seal=event.cancel_unstarted)
                self._cancel_unstarted |= event.cancel_unstarted
            case events.Aborted():
                self._abort(event.error)
            case events.Woken():
                pass
            case _:
                assert_never(event)

    def _take_events(self, pause: float) -> None:
        for event in self.mailbox.take(pause):
            self.handle(event)

    def _tick(self, now: float) -> None:
        self.status.tick(now)
        self.engine.poll(now)
        self.sender.let_others_pass(now)
        if not self._cancel_unstarted:
            self.sender.show_backlog(now)
        self.housekeeper.tick()
        self._next_tick = now + max(TICK_SECONDS, (self.clock() - now) / _TICKS_SHARE)

    def _may_have_work(self) -> bool:
        return bool(self.ledger.tasks or self.ledger.stages or self.graph.busy or self.dispatcher.in_flight)

    def _advance(self, now: float) -> float | None:
        """Start what can start. Returns when delayed work is next due."""
        if self._cancel_unstarted:
            self.flights.withdraw_stranded(now)
            self.ledger.cancel_unstarted()
        self.flights.review_stranded(now)
        self.graph.settle()
        self.ledger.absorb()
        self.journal.screen(self.graph, self._post_recalled)
        self.dispatcher.collect(now)
        if not self.housekeeper.is_behind:
            self.sender.fill(now)
        return self.dispatcher.next_due

    def _post_recalled(self, found: list[Found]) -> None:
        self.mailbox.post(events.Recalled(found))

    def _stop(self, targets: Sequence[Node | WorkRows] | None) -> None:
        ledger = self.ledger
        stop([*ledger.tasks, *ledger.stages] if targets is None else targets, self.flights, self.dispatcher, ledger)

    def _restore(self, lost: events.ResultLost) -> None:
        if isinstance(lost.error, Disconnected):
            self.losses.disconnected(lost.generation, lost.error, self.clock())
        elif lost.generation == self.engine.generation:
            self.losses.forget_reference(lost.blob)
        gatherer = Gatherer(self.shelf)
        gatherer.sources([Input(lost.need)])
        self.ledger.redo(gatherer.gone_tasks, gatherer.gone_rows)
        self.graph.add(Watch([lost.need], lost.then))

    def _drained(self) -> bool:
        ledger = self.ledger
        for stage in [stage for stage in ledger.open_stages if stage.finished]:
            ledger.discard(stage)
        # The mailbox last: a callback posts its new work before it ends.
        if ledger.tasks or ledger.stages or self.graph.busy or not self.callbacks.idle or not self.mailbox.is_empty:
            return False
        return self.housekeeper.everything_is_home()

    def _abort(self, error: BaseException | None) -> None:
        if not self.aborted:
            self.aborted = True
            if error:
                error = _as_final(error)
                # A script that never looks at its futures would otherwise seem to have finished.
                log.error("the run has stopped: %s", error)
            self.mailbox.shut(seal=True, error=error)
        for flight in self.flights:
            self.flights.withdraw(flight)

    def _wind_up(self) -> None:
        """Nothing that a user can wait for may stay pending, not even what was posted a moment ago."""
        with contextlib.suppress(Exception):
            self.journal.flush()
        ended = False
        while not (ended and self.mailbox.is_empty):
            for event in self.mailbox.take(0):
                # Results that were committed still count, but not once their tasks have been failed.
                if not (ended and isinstance(event, events.Committed | events.Recalled)):
                    with contextlib.suppress(Exception):
                        self.handle(event)
            if self.mailbox.is_empty:
                self._end_everything()
                ended = True

    def _end_everything(self) -> None:
        self.ledger.absorb()
        self.ledger.end_all(self.mailbox.error)
        while self.graph.busy:
            self.graph.settle()
            self.ledger.absorb()
            self.dispatcher.collect(0)


def _as_final(error: BaseException) -> FarcallError:
    if isinstance(error, FarcallError):
        return error
    final = BackendError(f"the run cannot go on: {error!r}")
    final.__cause__ = error
    return final
