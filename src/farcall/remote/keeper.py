"""The parent of a launched script. It stops the script when asked, and records how it ended."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from ..system.children import OWN_GROUP, signal_group
from ..system.turns import LOCKS_ARE_INHERITED, turn_at
from . import launches
from .channel import OUTPUT, frame

_POLL_SECONDS = 0.2
# Each signal, and the seconds after the request at which it is sent. The first lets executors close.
_STOPPING = [("SIGINT", 0), ("SIGTERM", 20), ("SIGKILL", 25)]


def keep(journal: str, spool: int | None, words: list[str]) -> int:
    """Run `farcall run WORDS` to its end, and return its status. `spool` is a file that gets its output as frames."""
    # A handler also undoes an inherited SIG_IGN for the script.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: launches.note(journal, stop=True))
    output = None if spool is None else subprocess.PIPE
    status = watch(start_script(journal, words, stdout=output, stderr=output), journal, spool)
    with contextlib.suppress(OSError):
        launches.note_end(journal, status)
    return status


def start_script(journal: str, words: list[str], **options: Any) -> "subprocess.Popen[bytes]":
    """Start `farcall run WORDS`, with these options of `Popen`."""
    command = [sys.executable, "-u", "-m", "farcall", "run", f"--journal={journal}", *words]
    script = subprocess.Popen(command, **options, **OWN_GROUP)
    with contextlib.suppress(OSError):
        launches.note(journal, pid=script.pid)
    return script


def watch(
    script: "subprocess.Popen[bytes]",
    journal: str,
    spool: int | None = None,
    each_second: Callable[[], None] = lambda: None,
) -> int:
    """Wait for the script's end, and return its status. Meanwhile show that it lives, and stop it when asked."""
    pipes = {pipe.fileno(): kind for pipe, kind in zip((script.stdout, script.stderr), OUTPUT, strict=True) if pipe}
    signals, asked_at, look_at = list(_STOPPING), None, 0.0
    while script.poll() is None:
        _copy(pipes, spool, _POLL_SECONDS)
        if (now := time.monotonic()) >= look_at:
            look_at = now + 1
            with contextlib.suppress(OSError):
                os.utime(launches.record_of(journal))
            if asked_at is None and (launch := launches.read_launch(journal)) and launch.stop:
                asked_at = now
            each_second()
        if asked_at is not None and signals and now >= asked_at + signals[0][1]:
            _stop(script, signals.pop(0)[0], journal)
    for _ in range(64):  # Bounded, because a process that it left behind may print for ever.
        if not _copy(pipes, spool, 0):
            break
    if script.returncode >= 0:
        return script.returncode
    from ..journal.script_end import note_death  # It needs packages that a host may not have yet.

    note_death(journal, script.pid)
    return 128 - script.returncode


def _stop(script: "subprocess.Popen[bytes]", name: str, journal: str) -> None:
    if not signal_group(script, name) and (run := launches.latest_run(journal)):
        from ..journal.stopping import ask_to_stop  # It needs packages that a host may not have yet.

        ask_to_stop(journal, run.id)


def _copy(pipes: dict[int, bytes], spool: int | None, seconds: float) -> bool:
    """Copy what the script has printed to the log and the spool.

    Those are files, so it never waits for a connection.
    """
    if not pipes:
        time.sleep(seconds)
        return False
    ready = select.select(list(pipes), [], [], seconds)[0]
    for pipe in ready:
        if not (data := os.read(pipe, 1 << 16)):
            del pipes[pipe]
        elif spool is not None:
            with contextlib.suppress(OSError):
                os.write(sys.stdout.fileno(), data)
                os.write(spool, frame(pipes[pipe], data))
    return bool(ready)


if __name__ == "__main__":
    with contextlib.nullcontext() if LOCKS_ARE_INHERITED else turn_at(launches.record_of(sys.argv[1])):
        sys.exit(keep(sys.argv[1], int(sys.argv[2]) if sys.argv[2] else None, sys.argv[3:]))
