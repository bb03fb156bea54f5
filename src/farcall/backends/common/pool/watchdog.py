"""A process beside the client. It tells the jobs that the client lives.

If the client is killed, it clears up; or, where there is a journal, has the jobs go on by themselves.

A thread could not: a client that is suspended, or busy in native code, would lose all its jobs.
"""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time

from ....shipping import bootstrap
from ..spool.bulletin import abandon, go_away, pulse
from .dialect import JobDialect, Refused, load_dialect

_PULSE_SECONDS = 3
_PATIENCE = 100


class Watchdog:
    """The client's hold on that process."""

    def __init__(self, folder: str, dialect_address: str, *, outlives_client: bool) -> None:
        """Start the process. Without a dialect, it never clears up."""
        duty = "leave" if outlives_client else "clear"
        call = "backends.common.pool.watchdog", "watch", dialect_address, folder, str(os.getpid()), duty
        self._process = subprocess.Popen(
            [sys.executable, "-I", bootstrap.__file__, *call],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )

    def end(self) -> None:
        self._process.kill()
        self._process.communicate()

    def leave_to_clear_up(self) -> None:
        """Have the process go on cancelling the jobs, and then remove the folder."""
        threading.Thread(target=self._process.wait, daemon=True).start()
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(b"!")


def watch(dialect_address: str, folder: str, client: str, duty: str) -> None:
    dialect = load_dialect(dialect_address, folder) if dialect_address else None
    # When the client's own job is cancelled, every process in it is signalled.
    warnings = dialect.warnings if dialect else ["SIGTERM"]
    for name in warnings:
        signal.signal(signal.Signals[name], lambda *_: None)
    while True:
        pulse(folder)
        # A fork of the client may keep the pipe open.
        if (is_readable := select.select([sys.stdin], [], [], _PULSE_SECONDS)[0]) or os.getppid() != int(client):
            break
    was_told_to_clear_up = is_readable and os.read(sys.stdin.fileno(), 1)
    if not dialect or (duty == "leave" and not was_told_to_clear_up):
        go_away(folder)
        return
    end_jobs(dialect, _PATIENCE)
    abandon(folder)
    shutil.rmtree(folder, ignore_errors=True)
    time.sleep(_PULSE_SECONDS)  # A submission that the client had started may still add a job.
    end_jobs(dialect, _PATIENCE)


def end_jobs(dialect: JobDialect, seconds: float) -> bool:
    """Cancel a run's jobs, and return whether they are known to be gone in time."""
    deadline, pause = time.monotonic() + seconds, 0.1
    cancelled: set[str] = set()
    while True:
        with contextlib.suppress(Refused):
            if not (left := {job for job, listing in dialect.jobs().items() if not listing.state.is_over}):
                return True
            if left - cancelled:
                dialect.cancel(left - cancelled)
            cancelled |= left
        if time.monotonic() + pause > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 10)
