"""The program that a launcher starts for each rank. It runs the task in a child, and does as the gang says.

It stays until the gang hangs up, because a launcher kills all ranks as soon as one of its processes is gone.
"""

import contextlib
import json
import math
import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from ....protocol import pipes
from ....protocol.batches import Fault, News, Outcome, UsedSoFar, encode_news, gathered_name
from ....system.files import publish
from ....system.machine import gpu_variable, visible_gpus
from ..output import Output
from ..process import Process
from .launching import OF_ANOTHER_LAUNCH, gang_address, own_rank
from .line import SECRET, GangLine, GangMessage, RankSetup

_PULSE_SECONDS = 0.2


def main(port: str) -> None:
    inherited, rank, address = _inherited_descriptors(), own_rank(), gang_address()
    line = GangLine(socket.create_connection((address, int(port))))
    line.connection.sendall(os.environ.pop(SECRET).encode())
    line.send("here", rank, os.environ.get("SLURMD_NODENAME", ""), socket.gethostname(), _free_port())
    messages = _messages(line)
    match next(messages, None):
        case "setup", fields:  # Any other word is that some ranks have not come.
            setup = RankSetup._make(fields)
            sys.path[:] = setup.path
            env = _variables(setup._replace(master_address=setup.master_address or address), rank)
            _RankSupervisor(line, setup, rank, env, inherited).serve(messages)


class _RankProcess(Process):
    """The child of one rank. It calls `before_ending` with a fault for which it is about to be stopped."""

    def __init__(
        self, setup: RankSetup, env: Mapping[str, str], inherited: Sequence[int], before_ending: Callable[[Fault], None]
    ) -> None:
        self.gang, self.inherited, self._before_ending = setup.gang, inherited, before_ending
        super().__init__(setup.folder, env)

    @property
    def failed_at(self) -> float:
        return float(self._status[pipes.FAILED_AT])

    def ask_for_inputs(self, serial: int) -> None:
        self._status[pipes.INPUTS_WANTED] = serial

    def _end(self, fault: Fault, output: Output, grace: float) -> Fault:
        self._before_ending(fault)
        return super()._end(fault, output, grace)


class _RankSupervisor:
    """Watches the child in the main thread, and listens to the gang in another."""

    def __init__(
        self, line: GangLine, setup: RankSetup, rank: int, env: Mapping[str, str], inherited: Sequence[int]
    ) -> None:
        self._line, self._setup, self._rank = line, setup, rank
        self._process = _RankProcess(setup, env, inherited, self._hold)
        self._process.space_checkpoints(setup.saving_pause)
        self._output, self._printed, self._told_peak = Output(), 0, 0
        # What the child is to run, and then None.
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._is_stopped = threading.Event()
        self._pulse_at, self._told_stack = 0.0, ""

    def serve(self, messages: Iterator[GangMessage]) -> None:
        self._line.send("started", self._process.pid)
        listener = threading.Thread(target=self._listen, args=(messages,), daemon=True)
        listener.start()
        for request in iter(self._requests.get, None):
            self._tell_end(self._process.run(request, self._setup.timeout, self._output, self._tick))
        # MPI's shutdown needs every rank, so only those that have all returned get time for it.
        self._process.close(None if self._is_stopped.is_set() else self._output)
        self._tell_output(final=True)
        self._line.send("closed")
        listener.join()

    def _listen(self, messages: Iterator[GangMessage]) -> None:
        process, setup = self._process, self._setup
        for message in messages:
            match message:
                case "run", request:
                    self._requests.put(request)
                case "gather", request, cells:
                    publish(os.path.join(setup.folder, gathered_name(setup.attempt, process.pid)), [cells])
                    self._requests.put(request)
                case "inputs", serial:
                    process.ask_for_inputs(serial)
                case ("move",):
                    process.ask_to_move()
                case ("finish",):
                    self._requests.put(None)
                case "stop", grace:
                    self._stop(grace)
        self._stop(0)

    def _stop(self, grace: float) -> None:
        self._process.cancel(grace)
        self._is_stopped.set()
        self._requests.put(None)

    def _hold(self, fault: Fault) -> None:
        """Leave the child alive until the gang has heard from all ranks, which its end would make fail too."""
        self._tell_end(fault)
        self._is_stopped.wait()

    def _tick(self, news: News | None) -> None:
        if news:
            self._line.send("news", encode_news(news))
        if self._output.has_news():
            self._tell_output(final=False)
        if (now := time.monotonic()) > self._pulse_at:
            self._pulse_at = now + _PULSE_SECONDS
            self._line.send("pulse", bool(self._process.called_at(has_ended=True)))
            self._tell_peak()
            if self._setup.is_watched and (stack := self._process.sample_stack(now)) != self._told_stack:
                self._told_stack = stack
                self._line.send("stack", stack)

    def _tell_end(self, end: Outcome | Fault) -> None:
        self._tell_output(final=True)
        self._tell_peak()
        if isinstance(end, Fault):
            self._line.send("fault", tuple(end))
            return
        if end.files:  # This holds for all checkpoints that rank 0 may still save.
            self._line.send("news", encode_news(UsedSoFar(sys.maxsize, end.files)))
        self._line.send("outcome", tuple(end), self._process.failed_at or time.time())

    def _tell_peak(self) -> None:
        if self._process.peak > self._told_peak:
            self._told_peak = self._process.peak
            self._line.send("peak", self._told_peak)

    def _tell_output(self, *, final: bool) -> None:
        for number, _, stream, text in self._output.take(final=final):
            if number > self._printed:
                self._printed = number
                self._line.send("printed", stream, _labelled(f"[rank {self._rank}] ", stream, text))


def _labelled(label: str, stream: str, text: str) -> str:
    """Return some output as whole lines, each of which starts with the label."""
    lines = text.removesuffix("\n").split("\n")
    if stream == pipes.LOG:
        return "".join(_labelled_record(label, line) for line in lines)
    if stream == pipes.BARS and not text.strip():
        return ""
    # A label would be drawn over, with all that comes before the last carriage return.
    shown = (line.removesuffix("\r").rpartition("\r")[2] for line in lines)
    return "".join(f"{label}{line}\n" for line in shown)


def _labelled_record(label: str, line: str) -> str:
    try:
        fields, was_handled = json.loads(line)
    except ValueError:  # A flood is cut anywhere.
        return ""
    return json.dumps([{**fields, "msg": label + fields["msg"]}, was_handled]) + "\n"


def _variables(setup: RankSetup, rank: int) -> dict[str, str]:
    """Return the variables that hold in the child whatever the client has, and take back those of the worker's job."""
    own = dict(os.environ.items() - setup.variables.items())
    for name, value in setup.variables.items():
        if not OF_ANOTHER_LAUNCH.fullmatch(name):
            os.environ.setdefault(name, value)
    # These are the ones that `torchrun` sets.
    own |= {
        "RANK": str(rank),
        "WORLD_SIZE": str(setup.size),
        "LOCAL_RANK": str(setup.local_rank),
        "LOCAL_WORLD_SIZE": str(setup.local_size),
        "MASTER_ADDR": setup.master_address,
        "MASTER_PORT": str(setup.master_port),
    }
    if setup.is_watched:  # torch's ranks would meet through io_uring, and the journal could not trust what it sees.
        own["USE_LIBUV"] = os.environ.get("USE_LIBUV", "0")
    if devices := (visible_gpus() or [])[: math.ceil(setup.gpus)]:
        per_rank = len(devices) / setup.local_size
        first = setup.local_rank * len(devices) // setup.local_size
        names = {gpu_variable(), *({"HIP_VISIBLE_DEVICES"} & os.environ.keys())}
        own |= dict.fromkeys(names, ",".join(devices[first : first + max(1, int(per_rank))]))
    return own


def _inherited_descriptors() -> list[int]:
    """Return what the launcher has left open. MPI's library talks to it through one of these."""
    found = []
    if sys.platform != "win32":
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):  # The listing has its own, which is closed by now.
                if descriptor > 2 and os.get_inheritable(descriptor):
                    found.append(descriptor)
    return found


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def _messages(line: GangLine) -> Iterator[GangMessage]:
    while (received := line.receive()) is not None:
        yield from received
