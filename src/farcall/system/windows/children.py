"""A supervised process on Windows: a job object holds all that it starts, and threads wait on its pipes."""

import contextlib
import ctypes
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

assert sys.platform == "win32"

import msvcrt  # noqa: E402

from .calls import call, handle_from  # noqa: E402

STACK_SIGNAL = SAMPLER_SIGNAL = 0
_REMOVE = "import shutil, sys, time; sys.stdin.read(); time.sleep(1); shutil.rmtree(sys.argv[1], True)"
JANITOR = sys.executable, "-I", "-S", "-c", _REMOVE
# Ctrl-C and the closing of a console do not reach it.
APART: Mapping[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
_PROCESS_LIST, _EXTENDED_LIMITS = 3, 9
_KILL_ON_CLOSE, _NO_CRASH_DIALOG = 0x2000, 0x400
_MOST_LISTED, _MOST_UNREAD = 4096, 256
# Output is only looked for now and then, and its pipes hold what is printed meanwhile.
_PIPE_BYTES = 1 << 20


class WindowsChild:
    """A Python process in a job object, with the same methods as `PosixChild`.

    Closing the job kills all its processes, so they cannot outlive the supervisor. There are no signals, so it cannot
    be asked to end, only killed, and gets no `grace`. No descriptors are `inherited`.
    """

    def __init__(
        self,
        arguments: Callable[[dict[str, int]], Sequence[str]],
        env: Mapping[str, str],
        status: int,
        grace: float,
        inherited: Sequence[int],
    ) -> None:
        self._job = handle_from("CreateJobObjectW", 0, 0)
        limits = (ctypes.c_uint64 * 18)(0, 0, _KILL_ON_CLOSE | _NO_CRASH_DIALOG)
        call("SetInformationJobObject", self._job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
        requests, self._requests = _large_pipe()
        own_replies, replies = os.pipe()
        pipes = {name: _large_pipe() for name in ("log", "stdout", "stderr")}
        self._output = {name: own for name, (own, _) in pipes.items()}
        fds = {"requests": requests, "replies": replies, "log": pipes["log"][1], "status": status}
        handles = {name: msvcrt.get_osfhandle(fd) for name, fd in fds.items()}
        self._replies: queue.Queue[bytes] = queue.Queue(_MOST_UNREAD)
        self._is_closed = False
        self._long_write: threading.Thread | None = None
        try:
            for handle in handles.values():
                os.set_handle_inheritable(handle, True)
            # A virtual environment's own python.exe only starts another, which would be outside the job.
            self.process = subprocess.Popen(
                [getattr(sys, "_base_executable", sys.executable), *arguments(handles)],
                stdin=subprocess.DEVNULL,
                stdout=pipes["stdout"][1],
                stderr=pipes["stderr"][1],
                startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": list(handles.values())}),
                env={**env, "__PYVENV_LAUNCHER__": sys.executable},
                **APART,
            )
            call("AssignProcessToJobObject", self._job, int(self.process._handle))  # type: ignore[attr-defined]
        except BaseException:
            self.close()
            raise
        finally:
            for fd in requests, replies, *(its for _, its in pipes.values()):
                os.close(fd)
            threading.Thread(target=self._copy_replies, args=(own_replies,), name="farcall-pipe", daemon=True).start()

    def send(self, data: bytes) -> None:
        """Write a request without waiting, since it may be frozen. Only a long one could wait for the pipe."""
        if self._long_write:  # A concurrent child may not have read it yet.
            self._long_write.join()
        with contextlib.suppress(OSError):  # If it has died, its other pipes show that.
            if len(data) < _PIPE_BYTES:
                os.write(self._requests, data)
            else:
                arguments = os.dup(self._requests), data
                self._long_write = threading.Thread(None, _write_and_close, "farcall-pipe", arguments, daemon=True)
                self._long_write.start()

    def read(self, seconds: float) -> list[tuple[str, bytes]]:
        # Not in threads, where what was printed before a reply could fall behind it.
        found = [(name, os.read(fd, size)) for name, fd in self._output.items() if (size := _bytes_waiting(fd))]
        with contextlib.suppress(queue.Empty):
            found.append(("replies", self._replies.get(timeout=0 if found else seconds)))
            found += [("replies", self._replies.get_nowait()) for _ in range(self._replies.qsize())]
        return found

    def has_replies(self) -> bool:
        return not self._replies.empty()

    def descendants(self) -> list[int]:
        listed = (ctypes.c_uint64 * (1 + _MOST_LISTED))()
        with contextlib.suppress(OSError):
            call("QueryInformationJobObject", self._job, _PROCESS_LIST, listed, ctypes.sizeof(listed), 0)
        return [pid for pid in listed[1 : 1 + (listed[0] >> 32)] if pid != self.process.pid]

    def signal_thread(self, thread: int, number: int) -> bool:
        return False

    def terminate(self) -> bool:
        return False

    def kill(self) -> None:
        call("TerminateJobObject", self._job, 1)
        self.process.wait()

    def close(self) -> None:
        self._is_closed = True
        output, self._output = self._output, {}
        for fd in self._requests, *output.values():
            os.close(fd)
        call("CloseHandle", self._job)

    close_pipes = close

    def _copy_replies(self, fd: int) -> None:
        with open(fd, "rb", buffering=0) as pipe:
            while not self._is_closed:
                data = pipe.read(1 << 16)
                while not self._is_closed:
                    with contextlib.suppress(queue.Full):
                        self._replies.put(data, timeout=1)
                        break
                if not data:
                    return


def _write_and_close(fd: int, data: bytes) -> None:
    with contextlib.suppress(OSError), open(fd, "wb") as pipe:
        pipe.write(data)


def _large_pipe() -> tuple[int, int]:
    ends = ctypes.c_ssize_t(), ctypes.c_ssize_t()
    call("CreatePipe", *map(ctypes.byref, ends), 0, _PIPE_BYTES)
    reading, writing = (msvcrt.open_osfhandle(end.value, os.O_NOINHERIT) for end in ends)
    return reading, writing


def _bytes_waiting(fd: int) -> int:
    count = ctypes.c_uint32()
    with contextlib.suppress(BrokenPipeError):
        call("PeekNamedPipe", msvcrt.get_osfhandle(fd), 0, 0, 0, ctypes.byref(count), 0)
    return count.value


def settle_in(names: Mapping[str, int]) -> dict[str, int]:
    for handle in names.values():
        os.set_handle_inheritable(handle, False)
    return {name: msvcrt.open_osfhandle(handle, os.O_NOINHERIT) for name, handle in names.items()}


def c_library() -> Any:
    return ctypes.CDLL("ucrtbase")
