"""This module has the driver, which puts its parts together and turns them."""

import contextlib
import functools
from collections.abc import Callable

from ..blobs.store import BlobStore
from ..display.progress import Progress
from ..errors import BackendError, FarcallError
from ..journal.base import Found, Journal
from ..planning.dispatcher import Dispatcher
from ..planning.pacing import Timing
from ..planning.windows import Windows
from ..system.event_log import log
from ..work.failures import Cause
from ..work.nodes import Node
from .admission import Admission
from .background import BackgroundIO
from .building import PayloadBuilder
from .cancelling import Canceller
from .checkpoints import Checkpoints
from .completion import Completion
from .engine import Engine
from .errands import keep_errand
from .failure_handling import FailureHandling
from .fetching import Fetcher
from .handing_over import Handovers
from .mailbox import Event, Mailbox
from .receiver import Receiver
from .results import ResultHandling
from .retention import Retention
from .sender import Sender
from .status import Status
from .supplies import Supplies

TICK_SECONDS = 0.2
# A tick looks at every live stage. With very many, ticks become rarer, and so stay a small share of the time.
_TICKS_SHARE = 0.05
# With more bytes than this waiting to be spilled, no batch is sent.
_MOST_OVERDUE = 32 << 20


class Driver:
    """The driver owns all state of a run. In each turn it handles the events that have come, and starts what can start.

    Users' threads post to `admission`, `canceller` and `retention`. A batch goes out through `sender`, which has a
    `PayloadBuilder` make its payload. It comes back through a `Fetcher` and a `Receiver`, and then goes to
    `ResultHandling` or to `failures`. Every task ends in `completion`. No part knows the driver.
    """

    def __init__(
        self,
        run: str,
        mailbox: Mailbox,
        engine: Engine,
        journal: Journal,
        store: BlobStore,
        progress: Progress,
        let_go: Callable[[], object],
    ) -> None:
        self.mailbox, self.engine, self.journal, backend = mailbox, engine, journal, engine.backend
        timing = Timing(backend.batch_seconds, backend.overhead)
        dispatcher = self.dispatcher = Dispatcher(
            run, Windows(engine.capacity, timing), shares_slots=backend.shares_slots
        )
        dispatcher.earlier_starts = {name: mailbox.clock() - ago for name, ago in journal.last_started.items()}
        graph = self.graph = dispatcher.graph
        retention = self.retention = Retention(results_stay_remote=not (backend.shares_disk or journal.keeps_results))
        completion = self.completion = Completion(graph, retention, journal, store.spill, mailbox)
        admission = self.admission = Admission(graph, retention, completion, journal)
        canceller = self.canceller = Canceller(dispatcher, completion, engine, journal, mailbox)
        journal.allow_errands(functools.partial(keep_errand, admission), dispatcher.out)
        supplies, checkpoints = Supplies(store), Checkpoints(engine, journal, store, mailbox)
        status = self.status = Status(completion.tallies, dispatcher, engine, supplies, journal, progress)
        failures = self.failures = FailureHandling(dispatcher, admission, completion, engine, journal)
        results = ResultHandling(dispatcher, completion, journal, supplies, store, mailbox)
        receiver = Receiver(dispatcher, engine, results, failures, canceller, status)
        fetcher = Fetcher(dispatcher, engine, journal, checkpoints, supplies, receiver, mailbox)
        builder = PayloadBuilder(dispatcher, admission, journal, supplies, store, mailbox)
        self._sender = Sender(dispatcher, builder, canceller, engine, fetcher, Handovers(dispatcher, journal))
        self.background = BackgroundIO(engine, retention, failures, store, mailbox)
        engine.on_disconnected, engine.on_new_workers = failures.disconnected, self._sender.workers_changed
        self._sender.workers_changed()
        self._spill, self._let_go, self.aborted = store.spill, let_go, False
        self._next_tick = mailbox.clock() + TICK_SECONDS

    def run(self, cause_of_stop: Callable[[Node], Cause]) -> None:
        """Turn until the run has ended. If it is cut short, each node that is left fails with `cause_of_stop`."""
        pause: float | None = 0
        try:
            while pause is not None:
                pause = self.turn(pause)
        except BaseException as error:
            self.abort(error)
        if self.aborted:
            self._wind_up(cause_of_stop)

    def turn(self, pause: float) -> float | None:
        """Wait at most `pause` for events. Return how long the next turn may wait, or None if there is to be none."""
        self._handle_events(pause)
        now = self.dispatcher.now = self.mailbox.clock()
        if self.aborted:
            return None
        if now >= self._next_tick:
            self._tick()
        # A reader that was just woken gets the interpreter sooner if there is nothing to look through.
        if self.completion.unfinished or self.dispatcher.batches or self.graph.busy:
            self._advance()
        if self._spill.overdue:
            self.background.start(self._spill.write_overdue)
        if self.retention.wanted_home:
            self.background.shorten_lineages()
        if self.mailbox.closing and self._is_drained():
            return None
        return 0 if self.graph.busy else max(0, min(self._next_tick, self.dispatcher.next_start) - now)

    def handle(self, event: Event) -> None:
        """Make one posted call. Tests check their invariants after each."""
        event[0](*event[1])

    def abort(self, error: BaseException | None = None) -> None:
        """End the run without waiting for its tasks."""
        if self.aborted:
            return
        self.aborted = True
        if error and not isinstance(error, FarcallError):
            cause, error = error, BackendError(f"the run cannot go on: {error!r}")
            error.__cause__ = cause
        if error:
            # A script that never looks at its futures would otherwise seem to have finished.
            log.error("the run has stopped: %s", error)
            log.debug("the last changes of its batches' states: %s", list(self.dispatcher.transitions))
        self.mailbox.shut(seal=True, error=error)
        for batch in self.dispatcher.out():
            self.canceller.withdraw(batch, "the run has stopped", runs_again=False)

    def _handle_events(self, pause: float) -> None:
        """Handle what comes. No variable outlasts this to keep the last event alive, with the results in it."""
        for event in self.mailbox.take(pause):
            self.dispatcher.now = self.mailbox.clock()
            self.handle(event)

    def _tick(self) -> None:
        now = self.dispatcher.now
        self.status.tick()
        self.engine.poll()
        self._sender.review_waiting()
        # The packer drops what it has not used lately. That can run a user's finalizers, so a helper does it.
        self.background.start(self._let_go)
        self._next_tick = now + max(TICK_SECONDS, (self.mailbox.clock() - now) / _TICKS_SHARE)

    def _advance(self) -> None:
        """Work out what follows from the events, and start what can start."""
        self.graph.settle()
        self.canceller.sweep()
        self.completion.absorb()
        if self.journal.keeps_results:
            nodes, self.graph.to_look_up = self.graph.to_look_up, {}
            for node in self.journal.look_up(nodes, self.mailbox.poster(self._found)):
                self.graph.looked_up(node, 0, node.size)
        self._send_what_is_ready()

    def _send_what_is_ready(self) -> None:
        self.dispatcher.collect()
        if (throttle := self.dispatcher.throttle) and throttle.lanes:
            throttle.count_adopted(task.node for task in self.status.adopted_tasks())
        if self._spill.overdue_bytes <= _MOST_OVERDUE:
            self._sender.fill()

    def _found(self, found: list[Found]) -> None:
        """End the tasks that the journal has results for, and let the others that it was asked about run."""
        reused, asked = self.journal.take_answer(found)
        self.status.show_adopted_output()
        self.completion.reuse(reused)
        for node, start, stop, _ in asked:
            self.graph.looked_up(node, start, stop)

    def _is_drained(self) -> bool:
        completion = self.completion
        for stage in [stage for stage in completion.open_stages if stage.finished]:
            self.canceller.discard(stage)
        # The mailbox last: a callback posts its new work before it ends.
        is_busy = (
            completion.unfinished or self.graph.busy or not (self.mailbox.callbacks.idle and self.mailbox.is_empty)
        )
        return not is_busy and not self.journal.finish_files() and self.background.everything_is_home()

    def _wind_up(self, cause_of_stop: Callable[[Node], Cause]) -> None:
        """End all that a user can wait for, even what was posted a moment ago. What was committed still counts."""
        with contextlib.suppress(Exception):
            self.journal.flush()
        while True:
            while not self.mailbox.is_empty:
                with contextlib.suppress(Exception):
                    self._handle_events(0)
            self.completion.end_all(cause_of_stop)
            if self.mailbox.is_empty:
                return
