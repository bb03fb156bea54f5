"""The connection to a HyperQueue server, with a time limit on every call."""

import contextlib
import json
import os
import select
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

from ..base import Disconnected

_CONNECT_SECONDS = 10
_CALL_SECONDS = 30


class JobProgress(NamedTuple):
    """How far one HyperQueue job has got."""

    # How many of a job's tasks have yet to end; and the errors of those that have just failed, by their ids.
    left: int
    errors: dict[int, str]


class Server:
    """The client's handle on a HyperQueue server. Calls go through the program in `binding.py`, so each can be given
    up.
    """

    def __init__(self, server_folder: Path, run_folder: Path | None) -> None:
        """Connect. If the client dies, the program clears up the `run_folder`, if there is one."""
        self._lock = threading.Lock()
        self._label = f"the HyperQueue server of {server_folder}"
        path = json.dumps([entry for entry in sys.path if isinstance(entry, str)])
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("binding.py")), str(run_folder or ""), path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "RUST_BACKTRACE": "0"},
            start_new_session=True,
        )
        try:
            self._call("connect", str(server_folder), seconds=_CONNECT_SECONDS)
        except BaseException:
            self.close()
            raise

    def submit(self, command: list[str], amounts: dict[str, str], seconds: float, priority: int, count: int) -> int:
        """A job of `count` equal tasks, for workers that have `seconds` left."""
        return int(self._call("submit", command, amounts, seconds, priority, count))

    def progress(self) -> dict[int, JobProgress]:
        return {job: JobProgress(left, dict(errors)) for job, left, errors in self._call("progress")}

    def cancel(self, jobs: list[int]) -> None:
        self._call("cancel", jobs)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        with self._lock:
            for stream in self._process.stdin, self._process.stdout:
                assert stream
                with contextlib.suppress(OSError):
                    stream.close()

    def _call(self, *request: object, seconds: float = _CALL_SECONDS) -> Any:
        with self._lock:
            try:
                kind, value = json.loads(self._exchange(json.dumps(request).encode() + b"\n", seconds))
            except (OSError, ValueError) as error:
                self._process.kill()  # Its late answer would be taken for the next one.
                kind, value = "error", str(error)
        if kind == "import":
            raise ImportError(value)
        if kind == "error":
            raise Disconnected(f"cannot use {self._label}: {value}")
        return value

    def _exchange(self, request: bytes, seconds: float) -> bytes:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(request)
        self._process.stdin.flush()
        answers = select.poll()
        answers.register(self._process.stdout, select.POLLIN)
        deadline, answer = time.monotonic() + seconds, b""
        while not answer.endswith(b"\n"):
            if not answers.poll(max(0, deadline - time.monotonic()) * 1000):
                raise TimeoutError(f"it did not answer within {seconds:g} s")
            if not (data := os.read(self._process.stdout.fileno(), 1 << 16)):
                raise ConnectionError("the connection was closed")
            answer += data
        return answer
