"""A supervised process on Windows: a job object holds all that it starts, and threads read its pipes."""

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

STACK_SIGNAL = LOOKOUT_SIGNAL = 0
_REMOVE = "import shutil, sys, time; sys.stdin.read() or time.sleep(1) or shutil.rmtree(sys.argv[1], True)"
JANITOR = sys.executable, "-I", "-S", "-c", _REMOVE
# Ctrl-C and the closing of a console do not reach it.
APART: Mapping[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
_PROCESS_LIST, _EXTENDED_LIMITS = 3, 9
_KILL_ON_CLOSE, _NO_CRASH_DIALOG = 0x2000, 0x400
_MOST_LISTED, _MOST_UNREAD = 4096, 256


class WindowsChild:
    """As `PosixChild`."""

    def __init__(
        self, arguments: Callable[[dict[str, int]], Sequence[str]], env: Mapping[str, str], board: int
    ) -> None:
        self._job = handle_from("CreateJobObjectW", 0, 0)
        limits = (ctypes.c_uint64 * 18)(0, 0, _KILL_ON_CLOSE | _NO_CRASH_DIALOG)
        call("SetInformationJobObject", self._job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
        requests, self.requests = os.pipe()
        pipes = {name: os.pipe() for name in ("replies", "log", "stdout", "stderr")}
        fds = {"requests": requests, "replies": pipes["replies"][1], "log": pipes["log"][1], "board": board}
        handles = {name: msvcrt.get_osfhandle(fd) for name, fd in fds.items()}
        self._arrived: queue.Queue[tuple[str, bytes]] = queue.Queue(_MOST_UNREAD)
        self._is_closed = False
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
            os.close(requests)
            for name, (own, its) in pipes.items():
                os.close(its)
                threading.Thread(target=self._copy, args=(name, own), name="farcall-pipe", daemon=True).start()

    def read(self, seconds: float) -> list[tuple[str, bytes]]:
        found = []
        with contextlib.suppress(queue.Empty):
            # What was printed before a reply may be a moment behind it, in another thread.
            found.append(self._arrived.get(timeout=seconds or 0.0005))
            found += [self._arrived.get_nowait() for _ in range(self._arrived.qsize())]
        return found

    def has_replies(self) -> bool:
        return not self._arrived.empty()

    def descendants(self) -> list[int]:
        listed = (ctypes.c_uint64 * (1 + _MOST_LISTED))()
        with contextlib.suppress(OSError):
            call("QueryInformationJobObject", self._job, _PROCESS_LIST, listed, ctypes.sizeof(listed), 0)
        return [pid for pid in listed[1 : 1 + (listed[0] >> 32)] if pid != self.process.pid]

    def terminate(self) -> bool:
        return False

    def kill(self) -> None:
        call("TerminateJobObject", self._job, 1)
        self.process.wait()

    def close(self) -> None:
        self._is_closed = True
        os.close(self.requests)
        call("CloseHandle", self._job)

    close_pipes = close

    def _copy(self, name: str, fd: int) -> None:
        with open(fd, "rb", buffering=0) as pipe:
            while not self._is_closed:
                data = pipe.read(1 << 16)
                while not self._is_closed:
                    with contextlib.suppress(queue.Full):
                        self._arrived.put((name, data), timeout=1)
                        break
                if not data:
                    return


def settle_in(names: Mapping[str, int]) -> dict[str, int]:
    for handle in names.values():
        os.set_handle_inheritable(handle, False)
    return {name: msvcrt.open_osfhandle(handle, os.O_NOINHERIT) for name, handle in names.items()}


def c_library() -> Any:
    return ctypes.CDLL("ucrtbase")
