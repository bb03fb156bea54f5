"""One child process, as its supervisor sees it: start it, give it a batch, watch it and end it."""

import contextlib
import glob
import json
import mmap
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping

from ...protocol.batches import Fault, Outcome
from ...protocol.pipes import CALLED_AT, LOG, NOT_STARTED, ROW, send, take_frame
from .output import Output

_POLL_SECONDS = 0.05
# Time to import and unpack, which a task's timeout does not count.
_LOADING_SECONDS = 120
_CLOSING_SECONDS = 10
_HOME = os.path.abspath(os.path.join(__file__, *[os.pardir] * 4))
# An executor within a task must not take the run's own cluster and journal as its defaults.
_NO_DEFAULTS = {"FARCALL_BACKEND": "", "FARCALL_JOURNAL": ""}
_BOOT = """\
import json, sys
config = json.loads(sys.argv.pop())
sys.path[:] = [config["home"], *config["path"]]
import cloudpickle, farcall
del sys.path[0]
from farcall.worker.child.main import serve
serve(config)
"""


class Process:
    """A child, with the pipes to it. One thread at a time may use it, but any may cancel it."""

    def __init__(self, folder: str, env: Mapping[str, str]) -> None:
        self.env = env
        # That of its first batch.
        self.kind: str | None = None
        self._received = bytearray()
        self._cancelled = False
        requests, self._requests = os.pipe()
        self._replies, replies = os.pipe()
        lifeline, self._lifeline = os.pipe()
        self._log, log = os.pipe()
        try:
            with tempfile.TemporaryFile(dir=folder) as shared:
                shared.truncate(16)
                self._progress = memoryview(mmap.mmap(shared.fileno(), 16)).cast("d")
                fds = {
                    "requests": requests,
                    "replies": replies,
                    "lifeline": lifeline,
                    "log": log,
                    "progress": shared.fileno(),
                }
                path = [entry or os.getcwd() for entry in sys.path if isinstance(entry, str)]
                self._child = subprocess.Popen(
                    [
                        sys.executable,
                        "-P",
                        "-c",
                        _BOOT,
                        json.dumps(
                            {"home": _HOME, "path": path, "folder": folder, "own": [*env, *_NO_DEFAULTS], **fds}
                        ),
                    ],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    pass_fds=list(fds.values()),
                    env={**os.environ, **env, **_NO_DEFAULTS},
                    start_new_session=True,
                )
        except BaseException:
            self._close_pipes()
            raise
        finally:
            for fd in (requests, replies, lifeline, log):
                os.close(fd)
        assert self._child.stdout and self._child.stderr
        self.pid = self._child.pid
        self._streams = {self._child.stdout.fileno(): "stdout", self._child.stderr.fileno(): "stderr", self._log: LOG}
        self._poll = select.poll()
        for fd in (self._replies, *self._streams):
            self._poll.register(fd, select.POLLIN)
        _open.add(self)

    def alive(self) -> bool:
        return self._child.poll() is None and not self._cancelled

    def run(
        self, request: bytes, timeout: float | None, output: Output, tick: Callable[[Outcome | None], None]
    ) -> Outcome | Fault:
        """Run one batch. `tick` is called now and then, and with any results that the child sends early."""
        self._progress[ROW], self._progress[CALLED_AT] = NOT_STARTED, 0
        with contextlib.suppress(BrokenPipeError):
            send(self._requests, request)
        row, row_seen_at = float(NOT_STARTED), time.monotonic()
        while True:
            self._read(output, _POLL_SECONDS)
            while frame := take_frame(self._received):
                outcome = Outcome.decode(frame)
                if outcome.final:
                    self._drain(output)
                    return outcome
                tick(outcome)
            if not self.alive() and (self._cancelled or not self._replies_waiting()):
                return self._death(output)
            tick(None)
            if timeout is not None:
                now = time.monotonic()
                if row != self._progress[ROW]:
                    row, row_seen_at = self._progress[ROW], now
                if now > (self._progress[CALLED_AT] or row_seen_at + _LOADING_SECONDS) + timeout:
                    self._kill()
                    self._drain(output)
                    return Fault("timeout", int(row), "")

    def cancel(self) -> None:
        """Make `run` stop the child. Safe from any thread."""
        self._cancelled = True

    def ask_to_stop(self) -> None:
        with contextlib.suppress(OSError):
            send(self._requests, b"")

    def close(self, output: Output | None = None) -> None:
        """End the child and all that it started. With `output`, it first gets time to close what it holds."""
        if output is not None:
            self.ask_to_stop()
            deadline = time.monotonic() + _CLOSING_SECONDS
            while self._child.poll() is None and time.monotonic() < deadline:
                self._read(output, 0.002)
            self._drain(output)
        self._kill()
        _open.discard(self)
        self._close_pipes()
        for stream in (self._child.stdout, self._child.stderr):
            assert stream
            stream.close()

    def _close_pipes(self) -> None:
        for fd in (self._requests, self._replies, self._lifeline, self._log):
            os.close(fd)

    def _read(self, output: Output, seconds: float) -> bool:
        events = self._poll.poll(seconds * 1000)
        for fd, _ in events:
            data = os.read(fd, 1 << 16)
            if not data:
                self._poll.unregister(fd)
                if fd == self._replies:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        self._child.wait(1)
                    self._cancelled = True
            elif fd == self._replies:
                self._received += data
            else:
                output.add(self._streams[fd], data)
        return bool(events)

    def _drain(self, output: Output) -> None:
        # Bounded, because a thread that the task left behind may print for ever.
        for _ in range(32):
            if not self._read(output, 0):
                break

    def _replies_waiting(self) -> bool:
        return any(fd == self._replies for fd, _ in self._poll.poll(0))

    def _death(self, output: Output) -> Fault:
        self._kill()
        self._drain(output)
        row, status = int(self._progress[ROW]), self._child.returncode
        how = f"exited with status {status}" if status >= 0 else f"was ended by {_signal_name(-status)}"
        if status == -signal.SIGKILL:
            how += " (often a sign that memory ran out)"
        text = f"its process {how}"
        if stderr := output.last_stderr():
            text += f". Its last stderr:\n{stderr}"
        if row == NOT_STARTED and status > 0:
            return Fault("broken", row, text)
        from_outside = -status in (signal.SIGKILL, signal.SIGTERM)
        return Fault("killed" if from_outside else "crash", row, text)

    def _kill(self) -> None:
        # Found first: once the child is dead, those that left its process group cannot be traced to it.
        descendants = _descendants(self.pid) if self._child.poll() is None else []
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        for pid in descendants:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        self._child.wait()


def _signal_name(number: int) -> str:
    try:
        return f"{signal.Signals(number).name} (signal {number})"
    except ValueError:
        return f"signal {number}"


def _descendants(ancestor: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for path in glob.glob("/proc/[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError), open(path, "rb") as stat:
            parent = int(stat.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(path.split("/")[2]))
    found = list(children.get(ancestor, ()))
    for pid in found:
        found.extend(children.get(pid, ()))
    return found


_open: set[Process] = set()


def _let_go_after_fork() -> None:
    # A fork that kept the lifelines would keep the children alive after their host was killed.
    for process in _open:
        with contextlib.suppress(OSError):
            process._close_pipes()
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_after_fork)
