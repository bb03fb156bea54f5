"""The gang's end of the lines: it lets ranks in, and keeps track of how each is doing."""

import contextlib
import dataclasses
import hmac
import os
import selectors
import socket
import time
from collections.abc import Callable, Iterator

from ....protocol.batches import Fault, Outcome
from ..process import AwakeClock
from .line import GangLine, GangMessage

_POLL_SECONDS = 0.05
# How long a new connection has to give the secret, and how long a rank may be silent.
_GREETING_SECONDS, _SILENT_SECONDS = 2, 60


@dataclasses.dataclass(eq=False)
class Rank:
    """What the gang knows of one rank."""

    line: GangLine
    address: str
    number: int = -1
    # SLURM's name for its node, the machine's own name, and a port that is free there.
    node: str = ""
    machine: str = ""
    port: int = 0
    # Of its child: the process id, the most memory that it has held, and how often it has been seen alive.
    pid: int = 0
    peak: int = 0
    pulses: int = 0
    # In a watched task: where it was a moment ago.
    stack: str = ""
    # Whether it has been given something to run that has not ended; and when it was last heard, by `Roll.clock`.
    is_running: bool = False
    heard_at: float = 0
    end: Outcome | Fault | None = None
    # In a timed task: a time at which its function had been called, by the gang's `time.monotonic`.
    called_by: float = 0
    # When it failed, by its own `time.time`.
    failed_at: float = 0
    # Whether nothing more is to be expected of it; and whether that is because its line broke before its end.
    is_closed: bool = False
    is_lost: bool = False


class Roll:
    """The ranks of one gang. `on_message` gets what they say of other things than themselves."""

    def __init__(self, on_message: Callable[[Rank, GangMessage], None]) -> None:
        self._on_message, self._selector = on_message, selectors.DefaultSelector()
        self.secret = os.urandom(16).hex()
        # Those that have called, by number; and those that have ended without a value, in the order heard.
        self.ranks: list[Rank] = []
        self.failed: list[Rank] = []
        # The most memory that the ranks of any one node have held.
        self.peak = 0
        self.clock = AwakeClock()

    @contextlib.contextmanager
    def letting_in(self, address: str, count: int) -> Iterator[int]:
        """Have a port open for so many ranks within the block, and give its number."""
        with socket.create_server((address, 0), backlog=count) as server:
            self._selector.register(server, selectors.EVENT_READ, server)
            yield server.getsockname()[1]
            self._selector.unregister(server)

    def give(self, rank: Rank, *message: object) -> None:
        """Send a rank something to run. From now until its end, it must show signs of life."""
        rank.end, rank.is_running, rank.heard_at = None, True, self.clock()
        rank.line.send(*message)

    def look(self) -> None:
        """Wait a moment for the ranks, and take in what they say."""
        for key, _ in self._selector.select(_POLL_SECONDS):
            if isinstance(key.data, Rank):
                self._listen_to(key.data)
            else:
                self._let_in(key.data)
        now = self.clock()
        for rank in self.ranks:
            if rank.is_running and now > rank.heard_at + _SILENT_SECONDS:
                rank.is_closed = True
                self.note_end(rank, Fault("frozen", 0, f"it gave no sign of life for {_SILENT_SECONDS} s"))

    def note_end(self, rank: Rank, end: Outcome | Fault) -> None:
        """Take in how a rank has ended. Only the first word counts: one that has failed is then stopped, or lost."""
        if rank.end:
            return
        rank.end, rank.is_running = end, False
        if isinstance(end, Fault) or end.failed or not end.ended:
            self.failed.append(rank)

    def hang_up(self) -> None:
        """Close all lines. The ranks then kill their children, and exit."""
        for rank in self.ranks:
            rank.line.connection.close()
        self._selector.close()

    def _let_in(self, server: socket.socket) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            connection, (address, _) = server.accept()
            undo.enter_context(connection).settimeout(_GREETING_SECONDS)
            if hmac.compare_digest(connection.recv(len(self.secret)), self.secret.encode()):
                connection.settimeout(_SILENT_SECONDS)
                self.ranks.append(rank := Rank(GangLine(connection), address))
                self._selector.register(connection, selectors.EVENT_READ, rank)
                undo.pop_all()

    def _listen_to(self, rank: Rank) -> None:
        if (messages := rank.line.receive()) is None:
            self._selector.unregister(rank.line.connection)
            rank.is_closed, rank.is_lost = True, not rank.end
            self.note_end(rank, Fault("killed", 0, "it was lost"))
            return
        rank.heard_at = self.clock()
        for message in messages:
            match message:
                case "here", *place:
                    rank.number, rank.node, rank.machine, rank.port = place
                    self.ranks.sort(key=lambda each: each.number)
                case "started", pid:
                    rank.pid = pid
                case "stack", stack:
                    rank.stack = stack
                case "pulse", was_called:
                    rank.pulses += 1
                    if was_called and not rank.called_by:
                        rank.called_by = time.monotonic()
                case "peak", peak:
                    rank.peak = peak
                    self.peak = max(self.peak, sum(other.peak for other in self.ranks if other.node == rank.node))
                case "outcome", fields, failed_at:
                    rank.failed_at = failed_at
                    self.note_end(rank, Outcome._make(fields))
                case "fault", fields:
                    self.note_end(rank, Fault._make(fields))
                case ("closed",):
                    rank.is_closed = True
                case _:
                    self._on_message(rank, message)
