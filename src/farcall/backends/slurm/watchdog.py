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
import time

from ...shipping import bootstrap
from ..common.spool.bulletin import abandon, pulse
from . import commands

_PULSE_SECONDS = 3
_PATIENCE = 100


def start_watchdog(folder: str) -> "subprocess.Popen[bytes]":
    """Closing its input has it clear up."""
    command = [sys.executable, "-I", bootstrap.__file__, "backends.slurm.watchdog", "watch", folder, str(os.getpid())]
    nowhere = subprocess.DEVNULL
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, cwd="/", start_new_session=True
    )


def watch(folder: str, client: str) -> None:
    # When the client's own job is cancelled, every process in it is signalled.
    signal.signal(signal.SIGTERM, lambda *_: None)
    while True:
        pulse(folder)
        # A fork of the client may keep the pipe open.
        if select.select([sys.stdin], [], [], _PULSE_SECONDS)[0] or os.getppid() != int(client):
            break
    end_jobs(folder, _PATIENCE)
    abandon(folder)
    shutil.rmtree(folder, ignore_errors=True)
    time.sleep(_PULSE_SECONDS)  # An `sbatch` that the client had started may still add a job.
    end_jobs(folder, _PATIENCE)


def end_jobs(folder: str, seconds: float) -> bool:
    """Cancel a run's jobs, and return whether they are known to be gone in time."""
    deadline, pause = time.monotonic() + seconds, 0.1
    cancelled: set[str] = set()
    while True:
        with contextlib.suppress(commands.Refused):
            if not (left := {job for job, listing in commands.jobs_of(folder).items() if not listing.is_over}):
                return True
            commands.cancel(left - cancelled)
            cancelled |= left
        if time.monotonic() + pause > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 10)
