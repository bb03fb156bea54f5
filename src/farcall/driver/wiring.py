"""Makes the driver's parts, and gives each the others that it needs."""

from collections.abc import Callable
from typing import Any

from ..blobs.shelf import Shelf
from ..blobs.store import BlobStore
from ..display.progress import Progress
from ..journal.base import Journal
from ..planning.dispatcher import Dispatcher
from ..planning.graph import Graph
from ..planning.pacing import Timing
from ..planning.windows import Windows
from ..protocol.cells import Cell
from ..system.event_log import EventLog
from ..system.threads import MakeThreads, Threads
from ..work.nodes import CallWork, StageWork, WorkGraph
from .checkpoints import Checkpoints
from .engine import Engine
from .flights import Flights
from .housekeeping import Housekeeper
from .ledger import Ledger
from .loop import Driver
from .losses import Losses
from .mailbox import Mailbox
from .overwritten import OverwrittenFiles
from .packages import Packages
from .receiver import Receiver
from .residents import HeldResidents
from .retention import Retention
from .sender import Sender
from .status import Status
from .steering import Steering

_MOST_HELPERS = 16


def make_driver(
    *,
    run: str,
    mailbox: Mailbox,
    engine: Engine,
    journal: Journal,
    store: BlobStore,
    shelf: Shelf,
    decode: Callable[[Cell], Any],
    let_go: Callable[[], object],
    progress: Progress,
    callbacks: Threads,
    make_threads: MakeThreads,
    clock: Callable[[], float],
) -> Driver:
    backend, post = engine.backend, mailbox.post
    events, residents, helpers = EventLog(), HeldResidents(), make_threads("helper", _MOST_HELPERS)
    graph: WorkGraph = Graph()
    windows: Windows[CallWork, StageWork] = Windows(engine.capacity, Timing(backend.batch_seconds, backend.overhead))
    dispatcher = Dispatcher(graph, windows)
    remote = not (backend.shares_disk or journal.keeps_results)
    retention = Retention(results_stay_remote=remote)
    ledger = Ledger(graph, retention, journal, shelf, mailbox.lock, post)
    flights = Flights(dispatcher, windows, engine, ledger)
    steering, packages = Steering(engine, events), Packages(store)
    checkpoints = Checkpoints(flights, engine, journal, store, make_threads("checkpoints", 1), post)
    overwritten = OverwrittenFiles(graph, ledger, shelf)
    sender = Sender(
        run,
        dispatcher,
        windows,
        flights,
        ledger,
        engine,
        store,
        shelf,
        remote,
        journal,
        overwritten,
        residents,
        packages,
        steering,
        helpers,
        post,
    )
    losses = Losses(dispatcher, flights, ledger, sender, steering, engine, journal, overwritten, store, shelf, events)
    receiver = Receiver(
        dispatcher=dispatcher,
        windows=windows,
        flights=flights,
        ledger=ledger,
        losses=losses,
        steering=steering,
        checkpoints=checkpoints,
        engine=engine,
        journal=journal,
        store=store,
        shelf=shelf,
        decode=decode,
        residents=residents,
        packages=packages,
        progress=progress,
        events=events,
        helpers=helpers,
        post=post,
    )
    return Driver(
        mailbox=mailbox,
        graph=graph,
        windows=windows,
        dispatcher=dispatcher,
        flights=flights,
        ledger=ledger,
        retention=retention,
        sender=sender,
        receiver=receiver,
        losses=losses,
        overwritten=overwritten,
        steering=steering,
        checkpoints=checkpoints,
        housekeeper=Housekeeper(engine, retention, store, shelf, let_go, helpers, post),
        status=Status(ledger.tallies, flights, windows, engine, steering, packages, journal, progress, events),
        engine=engine,
        journal=journal,
        store=store,
        shelf=shelf,
        callbacks=callbacks,
        clock=clock,
    )
