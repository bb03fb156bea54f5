"""A supervised process on Linux and macOS: a session of its own, and pipes that are polled."""

import contextlib
import fcntl
import math
import os
import resource
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import procfs, ps

_source = procfs if procfs.IS_THERE else ps

# On the first a child writes its stack; few programs use it. The second does that without interrupting the task's own
# system calls, and only Linux can aim it at one thread.
STACK_SIGNAL = signal.SIGURG
SAMPLER_SIGNAL = signal.SIGRTMIN + 5 if hasattr(signal, "SIGRTMIN") else 0
JANITOR = "/bin/sh", "-c", 'read line; sleep 0.3; rm -rf -- "$0"'
# A guard holds a child's lifeline and pipes open for a moment after the supervisor's death, and for the seconds that it
# lists if it has got SIGTERM itself. When a job or a machine ends, that goes to every process, in any order.
_GUARD = """\
trap 'trap "" TERM; read line; for second in $1; do kill -0 -$0 || exit; sleep 1; done; kill -9 -$0; exit' TERM
read line; sleep 0.1
"""
APART: Mapping[str, Any] = {"start_new_session": True}
# What a pipe holds, and what it is widened to for large messages. Linux allows a user 64 MiB for all pipes together.
_PIPE_SIZE = 64 << 10
_WIDE_PIPE_SIZE = min(1 << 20, (8 << 20) // (os.cpu_count() or 1))


class PosixChild:
    """A Python process in a session of its own, with pipes for its requests, replies, log and output.

    It also gets a *lifeline*: a pipe whose closing kills it and its process group, so that it cannot outlive its
    supervisor by more than `grace` seconds. It has those only if every process was told to end, for a task's handler.
    `arguments` makes Python's arguments from the names that the child has for its pipes and for `status`.
    It also keeps the descriptors that are `inherited`.
    """

    def __init__(
        self,
        arguments: Callable[[dict[str, int]], Sequence[str]],
        env: Mapping[str, str],
        status: int,
        grace: float,
        inherited: Sequence[int],
    ) -> None:
        requests, self._requests = os.pipe()
        os.set_blocking(self._requests, False)
        self._unsent, self._sending = memoryview(b""), threading.Lock()
        replies, its_replies = os.pipe()
        lifeline, own_lifeline = os.pipe()
        log, its_log = os.pipe()
        self._wide: set[int] = set()
        self._ends = [self._requests, replies, own_lifeline, log]
        fds = {"requests": requests, "replies": its_replies, "lifeline": lifeline, "log": its_log}
        try:
            self.process = subprocess.Popen(
                [sys.executable, *arguments({**fds, "status": status})],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[*fds.values(), status, *inherited],
                env=env,
                start_new_session=True,
            )
        except BaseException:
            self.close_pipes()
            raise
        finally:
            for fd in fds.values():
                os.close(fd)
        assert self.process.stdout and self.process.stderr
        self._streams = [self.process.stdout, self.process.stderr]
        self._names = {replies: "replies", log: "log"}
        self._names |= {self.process.stdout.fileno(): "stdout", self.process.stderr.fileno(): "stderr"}
        self._poll = select.poll()
        for fd in self._names:
            self._poll.register(fd, select.POLLIN)
        self._family: list[int] = []
        guards_input, guards_line = os.pipe()
        self._ends.append(guards_line)
        try:
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, str(self.process.pid), " ".join(map(str, range(math.ceil(grace))))],
                stdin=guards_input,
                stdout=own_lifeline,
                stderr=subprocess.DEVNULL,
                pass_fds=list(self._names),
                cwd="/",
                env={"PATH": env.get("PATH", os.defpath)},
                start_new_session=True,
            )
        except BaseException:
            self.kill()
            self._close_streams()
            raise
        finally:
            os.close(guards_input)

    def send(self, data: bytes) -> None:
        """Write to its requests without waiting, since it may be frozen. What does not fit goes out during `read`."""
        with self._sending:
            self._unsent = memoryview(bytes(self._unsent) + data if self._unsent else data)
            if len(data) > _PIPE_SIZE:
                self._widen(self._requests)
            self._write()
            if self._unsent:
                self._poll.register(self._requests, select.POLLOUT)

    def _widen(self, fd: int) -> None:
        """Have a pipe hold more. Beside a busy thread, each read or write waits 5 ms for the interpreter."""
        if fd not in self._wide and sys.platform == "linux" and _WIDE_PIPE_SIZE > _PIPE_SIZE:
            self._wide.add(fd)
            with contextlib.suppress(OSError):
                fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, _WIDE_PIPE_SIZE)

    def _write(self) -> None:
        try:
            self._unsent = self._unsent[os.write(self._requests, self._unsent) :] or memoryview(b"")
        except BlockingIOError:
            pass
        except OSError:  # It has died, which its other pipes show.
            self._unsent = memoryview(b"")

    def read(self, seconds: float) -> list[tuple[str, bytes]]:
        """What has come on each pipe. One that has ended gives nothing, once."""
        found = []
        for fd, _ in self._poll.poll(seconds * 1000):
            if fd == self._requests:
                with self._sending:
                    self._write()
                    if not self._unsent:
                        self._poll.unregister(fd)
                continue
            if not (data := os.read(fd, _WIDE_PIPE_SIZE if fd in self._wide else _PIPE_SIZE)):
                self._poll.unregister(fd)
            elif len(data) == _PIPE_SIZE and self._names[fd] == "replies":
                self._widen(fd)
            found.append((self._names[fd], data))
        return found

    def has_replies(self) -> bool:
        return any(self._names.get(fd) == "replies" for fd, _ in self._poll.poll(0))

    def descendants(self, *, exactly: bool = False) -> list[int]:
        children: dict[int, list[int]] = {}
        for pid, parent in (_source.parents() if exactly else _source.recent_parents()).items():
            children.setdefault(parent, []).append(pid)
        found = list(children.get(self.process.pid, ()))
        for pid in found:
            found.extend(children.get(pid, ()))
        return found

    def signal_thread(self, thread: int, number: int) -> bool:
        """Signal one thread, and return whether signals can be sent. The main thread's id is the process's."""
        # What `kill` sends goes to any thread if the one that is meant cannot take it just then.
        if tgkill := getattr(c_library(), "tgkill", None):
            tgkill(self.process.pid, thread, number)
        else:
            send_signal([thread], number)
        return True

    def terminate(self) -> bool:
        """Ask all its processes to end. Returns whether they can be asked."""
        # Noted now: once the child is dead, those that left its process group cannot be traced to it.
        self._family = self._alive()
        send_signal(self._family, signal.SIGTERM)
        return True

    def kill(self) -> None:
        send_signal([-self.process.pid, *self._family, *self._alive()], signal.SIGKILL)
        self._family = []
        self.process.wait()

    def close_pipes(self) -> None:
        while self._ends:
            os.close(self._ends.pop())

    def close(self) -> None:
        self._guard.kill()
        self._guard.wait()
        self._close_streams()

    def _close_streams(self) -> None:
        self.close_pipes()
        for stream in self._streams:
            stream.close()

    def _alive(self) -> list[int]:
        return [self.process.pid, *self.descendants(exactly=True)] if self.process.poll() is None else []


def send_signal(pids: Sequence[int], number: int) -> None:
    """Signal those of the processes that still exist. A negative id stands for a process group."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def settle_in(names: Mapping[str, int]) -> dict[str, int]:
    """Set up the child from within: have it end with its supervisor, and return its descriptors by name."""
    for fd in names.values():
        os.set_inheritable(fd, False)
    _end_when_closed(names["lifeline"])
    with contextlib.suppress(ValueError, OSError):
        # Each mapped argument holds a descriptor.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    return dict(names)


def c_library() -> Any:
    import ctypes

    return ctypes.CDLL(None)


def kill_when_closed(lifeline: int, group: int) -> None:
    """Have Linux kill a process group when the other end of a pipe closes. One of its processes must hold this end."""
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _end_when_closed(lifeline: int) -> None:
    """Kill the process group when the lifeline closes, even while native code holds the interpreter."""
    if sys.platform == "linux" and procfs.IS_THERE:
        kill_when_closed(lifeline, os.getpid())
    else:
        # Detached, so that a task which waits for all its children does not wait for this.
        subprocess.run(["/bin/sh", "-c", "exec 3<&0; (read line <&3; kill -9 0) >/dev/null 2>&1 &"], stdin=lifeline)

    def watch() -> None:  # It may have closed before that.
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="farcall-lifeline", daemon=True).start()
