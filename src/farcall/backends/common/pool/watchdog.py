"""A process beside the client. It tells the jobs that the client lives, and clears up if the client is killed.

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
from ..spool.bulletin import abandon, pulse
from .dialect import JobDialect, Refused, SiteDialect, load_dialect

_PULSE_SECONDS = 3
_PATIENCE = 100


class Watchdog:
    """The client's hold on that process."""

    def __init__(self, dialect: SiteDialect) -> None:
        call = "backends.common.pool.watchdog", "watch", dialect.address(), dialect.folder, str(os.getpid())
        self._process = subprocess.Popen(
            [sys.executable, "-I", bootstrap.__file__, *call],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )

    def release(self, *, jobs_are_gone: bool) -> None:
        """End the process, or else have it go on cancelling the jobs."""
        if jobs_are_gone:
            self._process.kill()
            self._process.wait()
        else:
            threading.Thread(target=self._process.wait, daemon=True).start()
        assert self._process.stdin
        self._process.stdin.close()


def watch(dialect_address: str, folder: str, client: str) -> None:
    dialect = load_dialect(dialect_address, folder)
    # When the client's own job is cancelled, every process in it is signalled.
    for name in dialect.warnings:
        signal.signal(signal.Signals[name], lambda *_: None)
    while True:
        pulse(folder)
        # A fork of the client may keep the pipe open.
        if select.select([sys.stdin], [], [], _PULSE_SECONDS)[0] or os.getppid() != int(client):
            break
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
