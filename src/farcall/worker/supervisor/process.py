"""One child process, as its supervisor sees it: start it, give it a batch, watch it and end it.

A child may crash, hang or be frozen at any moment, so nothing here waits on it without a limit. What it is doing is
read from the shared status, which needs no answer from it.
"""

import contextlib
import json
import mmap
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, Protocol

from ...protocol import pipes
from ...protocol.batches import Fault, Moving, News, Outcome, decode_news
from ...protocol.pipes import CALLED_AT, NOT_STARTED, RETURNED, ROW, STATUS_SIZE, WISH, framed, take_frame
from ...system.children import Child, ending
from ...system.disk import memory_file
from ...system.processes import at_fork, variable_name
from ..checkpoints import IN_A_TASK
from .meter import Meter
from .output import Output
from .stacks import Stacks, is_importing

# Between SIGTERM and SIGKILL.
GRACE_SECONDS = 5.0
_POLL_SECONDS, _LONGEST_GAP = 0.05, 3
# Beyond a task's timeout: time to start and unpack; and time for imports, the initializer, or packing the result.
_LOADING_SECONDS, IMPORTING_SECONDS = 10, 120
# How long a child may stand still after a stop signal; and how long it gets to close what it holds.
_FROZEN_SECONDS = 30
_CLOSING_SECONDS = 10
_SIGKILL = 9
# The folder from which this farcall was imported.
_HOME = os.path.abspath(os.path.join(__file__, *[os.pardir] * 4))
# An executor within a task must not take the run's own cluster and journal as its defaults.
_TASK_VARIABLES = {"FARCALL_BACKEND": "", "FARCALL_JOURNAL": "", IN_A_TASK: "1"}
_FLAGS = ["-P", "-B"] if sys.flags.dont_write_bytecode else ["-P"]
# The child's program. It is in a function, so that `__main__` has no names that could hide the script's.
_BOOT = """\
def __boot__():
    import json, sys
    config = json.loads(sys.argv.pop())
    sys.path[:] = [config["home"], *config["path"]]
    import cloudpickle, farcall
    del sys.path[0]
    from farcall.worker.child import main, script_names
    script_names.stand_in_for_the_script()
    main.serve(config)
__boot__()
"""


class AwakeClock:
    """A clock for one who reads it several times a second. It leaves out the time for which the job was suspended."""

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()

    def __call__(self) -> float:
        now = time.monotonic()
        self._seconds, self._read_at = self._seconds + min(now - self._read_at, _LONGEST_GAP), now
        return self._seconds


class Supervised(Protocol):
    """What runs a batch for a host: a `Process`, whose docstrings say more, or what stands in for one."""

    kind: tuple[str, str] | None
    idle_since: float

    @property
    def pid(self) -> int: ...

    @property
    def was_terminated(self) -> bool: ...

    @property
    def row(self) -> int: ...

    @property
    def peak(self) -> int: ...

    def run(
        self, request: bytes, timeout: float | None, output: Output, tick: Callable[[News | None], None]
    ) -> Outcome | Fault: ...

    def sample_stack(self, now: float) -> str: ...

    def called_at(self, *, has_ended: bool) -> float: ...

    def space_checkpoints(self, seconds: float) -> None: ...

    def ask_to_move(self) -> None: ...

    def cancel(self, grace: float = GRACE_SECONDS) -> None: ...

    def close(self, output: Output | None = None) -> None: ...


class Process:
    """A child with its pipes and its shared status. One thread at a time may use it, but any may cancel it."""

    # If it is one of a task's ranks: a name that only they have, and the descriptors that it gets from their launcher.
    gang = ""
    inherited: Sequence[int] = ()

    def __init__(self, folder: str, env: Mapping[str, str]) -> None:
        self.env = env
        # The client's folder and the `Order.kind` of its first batch. It then serves no others.
        self.kind: tuple[str, str] | None = None
        self.idle_since = 0.0
        self._received = bytearray()
        self._cancelled = self._hung_up = False
        self._grace = GRACE_SECONDS
        # For a timed batch: what the child last showed, since when, and when it was last seen to import.
        self._step: list[float] = []
        self._looked_at = self._suspended_for = 0.0
        self._step_began = self._importing_at = 0.0
        self._status_file = memory_file(folder)
        path = import_path()
        config = {"home": _HOME, "path": path, "folder": folder, "own": [*map(variable_name, env), *_TASK_VARIABLES]}
        try:
            self._status_file.write(bytes(STATUS_SIZE))  # The child's stacks follow, at the offset that both share.
            self._status = memoryview(mmap.mmap(self._status_file.fileno(), STATUS_SIZE)).cast("d")
            self._child = Child(
                lambda pipes: [*_FLAGS, "-c", _BOOT, json.dumps({**config, "pipes": pipes, "gang": self.gang})],
                {**os.environ, **{variable_name(name): value for name, value in env.items()}, **_TASK_VARIABLES},
                self._status_file.fileno(),
                GRACE_SECONDS,
                self.inherited,
            )
        except BaseException:
            self._status_file.close()
            raise
        self._process, self.pid = self._child.process, self._child.process.pid
        self.meter, self.stacks = Meter(self._child), Stacks(self._child, self._status, self._status_file)
        _open.add(self)

    @property
    def was_terminated(self) -> bool:
        """Whether a SIGTERM from someone else has ended it, as at the end of a scheduler's job."""
        return self._process.returncode == -signal.SIGTERM and not self._cancelled

    @property
    def row(self) -> int:
        """The position of the running task in its batch. It is negative if there is none, or if that is not known."""
        return int(self._status[ROW])

    @property
    def peak(self) -> int:
        """The most bytes of memory that it has held in this batch."""
        return self.meter.peak

    def sample_stack(self, now: float) -> str:
        return self.stacks.sample(now)

    def called_at(self, *, has_ended: bool) -> float:
        """Return when the running task of a timed batch was called, or the last of one that has ended; or else 0."""
        return float(self._status[pipes.LAST_CALLED_AT if has_ended else CALLED_AT])

    def alive(self) -> bool:
        return self._process.poll() is None and not (self._cancelled or self._hung_up)

    def run(
        self, request: bytes, timeout: float | None, output: Output, tick: Callable[[News | None], None]
    ) -> Outcome | Fault:
        """Run one batch, and return its outcome or why there is none. After a fault the child is dead.

        What the child prints goes to `output`. `tick` is called many times a second, and with all that the child says
        before the end.
        """
        self.start(request)
        return self.finish(timeout, output, tick)

    def start(self, request: bytes) -> None:
        """Do the first step of `run`, which takes no waiting."""
        status = self._status
        status[ROW] = status[RETURNED] = NOT_STARTED
        status[CALLED_AT] = status[pipes.LAST_CALLED_AT] = status[WISH] = 0
        self.meter.begin(time.monotonic())
        self.stacks.begin()
        self._child.send(framed(request))

    def finish(self, timeout: float | None, output: Output, tick: Callable[[News | None], None]) -> Outcome | Fault:
        """Do the rest of `run`."""
        status, meter = self._status, self.meter
        self._step, self._looked_at = [], time.monotonic()
        while True:
            if not self._read(output, _POLL_SECONDS):
                meter.read_peak()
            while frame := take_frame(self._received):
                news = decode_news(frame)
                if isinstance(news, Outcome) and status[pipes.GOT_SIGTERM]:
                    # The task's programs got that too, so what it has raised or returned may be the signal's doing.
                    return self._end(Fault("moved", self.row, "it got SIGTERM"), output, grace=0)
                if isinstance(news, Outcome) and news.final:
                    self.drain(output)
                    meter.end(time.monotonic())
                    return news
                if isinstance(news, Moving):
                    return self._end(Fault("moved", self.row, "it saved its state"), output, grace=0)
                tick(news)
            if self._cancelled:
                return self._end(Fault("killed", self.row, "it was stopped"), output, self._grace)
            if not self.alive() and not self._child.has_replies():
                return self._death(output)
            tick(None)
            meter.look(now := time.monotonic(), is_suspended=bool(status[pipes.SUSPENDED]))
            if meter.stopped_for > _FROZEN_SECONDS:
                text = f"its process stood still for {_FROZEN_SECONDS} s after a stop signal"
                return self._end(Fault("frozen", self.row, text), output, grace=0)
            if timeout is not None and (fault := self._overrun(timeout, now)):
                return self._end(fault, output, GRACE_SECONDS)

    def send(self, message: bytes) -> None:
        """Send a further message to a concurrent child. One other thread may do that during `run`."""
        self._child.send(framed(message))

    def space_checkpoints(self, seconds: float) -> None:
        self._status[pipes.LONGEST_SAVING_PAUSE] = seconds

    def ask_to_move(self) -> None:
        """Have a task that uses checkpoints save at its next one. `run` then ends with the fault "moved"."""
        self._status[WISH] = pipes.SAVE_AND_MOVE

    def cancel(self, grace: float = GRACE_SECONDS) -> None:
        """Make `run` stop the child. Safe from any thread."""
        self._grace, self._cancelled = grace, True

    def ask_to_stop(self) -> None:
        """Have an idle child close what it holds and exit. An empty request means that."""
        self._child.send(framed(b""))

    def close(self, output: Output | None = None) -> None:
        """End the child and all that it started. With `output`, it first gets time to close what it holds."""
        if output is not None:
            self.ask_to_stop()
            deadline = time.monotonic() + _CLOSING_SECONDS
            while self._process.poll() is None and time.monotonic() < deadline:
                self._read(output, 0.002)
            self.drain(output)
        self._child.kill()
        _open.discard(self)
        self._child.close()
        self._status_file.close()

    def _read(self, output: Output, seconds: float) -> bool:
        """Wait up to `seconds` for the child's pipes, take what has come, and return whether anything has."""
        arrived = self._child.read(seconds)
        for pipe, data in arrived:
            if pipe != "replies":
                output.add(pipe, data)
            elif data:
                self._received += data
            else:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(1)
                self._hung_up = True
        return bool(arrived)

    def drain(self, output: Output) -> None:
        """Read what is left in the pipes, but not without end: a thread that the task left may print for ever."""
        for _ in range(32):
            if not self._read(output, 0):
                break

    def _overrun(self, timeout: float, now: float) -> Fault | None:
        """Return the fault if a timed task has taken too long.

        The timeout is for the call itself. Loading its arguments and packing its result get more time, and imports more
        still, since a cold network disk can make them very slow. Installing packages has no limit here.
        """
        step = list(self._status[:WISH])
        row, called_at, returned, phase = step
        if step != self._step:
            self._step, self._step_began, self._importing_at, self._suspended_for = step, now, now, 0.0
        # This process looks many times a second, so after a long gap it has been suspended, and the child with it.
        if now > self._looked_at + _LONGEST_GAP:
            self._suspended_for += now - max(self._looked_at, called_at or self._step_began)
        self._looked_at, now = now, now - self._suspended_for
        if phase == pipes.INSTALLING or now < (called_at or self._importing_at + _LOADING_SECONDS) + timeout:
            return None
        if called_at:
            return Fault(
                "timeout", int(row), f"it ran longer than its timeout of {timeout:g} s", self.stacks.interrupt()
            )
        is_patient = now < self._step_began + IMPORTING_SECONDS + timeout
        is_packing = returned == row != NOT_STARTED
        if is_patient and (row == NOT_STARTED or is_packing or phase == pipes.INITIALIZING):
            return None
        stack = self.stacks.interrupt()
        if is_patient and is_importing(stack):
            self._importing_at = now
            return None
        doing = "packing its result" if is_packing else "loading its function and arguments"
        text = f"{doing} took {now - self._step_began:.0f} s, beyond what its timeout of {timeout:g} s allows"
        return Fault("timeout", int(row), text, stack)

    def _death(self, output: Output) -> Fault:
        """Return why the child has died, from its exit status and what it left in the shared status."""
        self._child.kill()
        self.drain(output)
        row, code = self.row, self._process.returncode
        if reason := int(self._status[pipes.HALTED]):
            has_changed = bool(self._status[pipes.HAS_CHANGED_INPUTS])
            return Fault("halted", row, "its watcher halted it", reason=reason, has_changed_inputs=has_changed)
        text, killer = f"its process {ending(code)}", max(0, -code)
        if killer == _SIGKILL:
            if self.meter.memory_ran_out():
                return Fault("memory", row, "the kernel killed its process because memory ran out", signal=killer)
            text += " (often a sign that memory ran out)"
        if row == NOT_STARTED and code > 0:
            return Fault("broken", row, text, stderr=output.last_stderr())
        kind: Literal["killed", "crash"] = "killed" if killer in (_SIGKILL, signal.SIGTERM) else "crash"
        return Fault(kind, row, text, self.stacks.take(), killer, output.last_stderr())

    def _end(self, fault: Fault, output: Output, grace: float) -> Fault:
        """Stop the child because of `fault`. A task that handles SIGTERM gets `grace` seconds to end by itself."""
        self._status[WISH] = pipes.STOP
        deadline = time.monotonic() + (grace if grace and self._child.terminate() else 0)
        while time.monotonic() < deadline and self._process.poll() is None and not self._has_answered():
            self._read(output, 0.01)
        self._child.kill()
        self.drain(output)
        return fault

    def _has_answered(self) -> bool:
        frame = take_frame(self._received)
        return bool(frame and isinstance(news := decode_news(frame), Outcome) and news.final)


def import_path() -> list[str]:
    """Return this process's `sys.path`, in a form that means the same to one in another folder."""
    return [entry or os.getcwd() for entry in sys.path if isinstance(entry, str)]


_open: set[Process] = set()


def _let_go_after_fork() -> None:
    """Close a fork's copies of the pipes, which would keep the children alive after their host was killed."""
    # A fork that kept the lifelines would keep the children alive after their host was killed.
    for process in _open:
        with contextlib.suppress(OSError):
            process._child.close_pipes()
            process._status_file.close()
    _open.clear()


at_fork(after_in_child=_let_go_after_fork)
