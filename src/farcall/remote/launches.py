"""Launches a script so that it runs by itself, and keeps two files about that beside its journal.

`JOURNAL.log` has the output of every launch. `JOURNAL.run` tells of the latest, in lines of JSON. The script's keeper
holds a lock on it, and since all goes through that file, it works from any machine that has the folder.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from ..errors import FarcallError, JournalError
from ..system.children import APART
from ..system.private import private_opener
from ..system.turns import LOCKS_ARE_INHERITED, try_lock

if TYPE_CHECKING:
    from .as_job.chain import JobChain

POLL_SECONDS = 0.1
# Another machine's lock may not show here, so a keeper also touches its file.
_SILENCE = 60.0
# How long a script is watched for failure: at most, and after it has opened its journal.
_START_SECONDS, _GRACE_SECONDS = 8.0, 1.5
# A keeper has killed its script by then.
_STOPPING_SECONDS = 30


class Launch(NamedTuple):
    """One start of a script, as `JOURNAL.run` tells of it. `stop` asks its keeper to end it."""

    started: float
    host: str
    python: str
    folder: str
    # Where its output begins in the log.
    offset: int
    pid: int = 0
    stop: bool = False
    status: int | None = None
    ended: float = 0
    # Why it has ended, if that was not the script's own doing.
    reason: str = ""
    script: str = ""
    as_job: bool = False
    # For a script that runs as jobs: their dialect and folder, and whether a keeper has taken charge and not yet left.
    dialect: str = ""
    jobs_folder: str = ""
    is_kept: bool = True
    # How many jobs have started it; and the last one's id, its own log and the least number of its runs.
    jobs: int = 0
    job: str = ""
    job_log: str = ""
    first_run: int = 0
    # How many results waited with the tasks' jobs when they were last counted.
    uncollected: int = 0
    # These are found out and not recorded. The second is a sentence about the job that is yet to start the script.
    is_live: bool = False
    awaited: str = ""

    def chain(self) -> "JobChain":
        from .as_job.chain import chain_in  # It needs packages that a host may not have yet.

        return chain_in(self.dialect, self.jobs_folder)


class LatestRun(NamedTuple):
    """The last run that a journal has recorded."""

    id: int
    started: float
    state: str


def log_of(journal: str) -> str:
    return f"{journal}.log"


def record_of(journal: str) -> str:
    return f"{journal}.run"


def default_journal(script: str) -> str:
    return f"{script.removesuffix('.py')}.farcall"


def latest_launch(journal: str) -> Launch | None:
    """Return the latest launch. It is live while it has a keeper, or a job that is to bring one."""
    launch = read_launch(journal)
    if not launch or not launch.jobs_folder or launch.is_live or launch.status is not None:
        return launch
    if awaited := launch.chain().what_is_awaited():
        return launch._replace(is_live=True, awaited=awaited)
    if (again := read_launch(journal)) != launch:  # Its last job has ended it meanwhile.
        return again
    reason = f"the script's jobs are gone, and it has not ended. {launch.chain().last_words()}"
    return launch._replace(reason=reason.removesuffix(". "))


def read_launch(journal: str) -> Launch | None:
    """Return the latest launch without asking a scheduler. It is live only while it has a keeper."""
    try:
        with open(record_of(journal), "rb") as file:
            is_locked = not try_lock(file, shared=True)  # First, since a keeper writes the status and then lets go.
            launch = _parse(file.read())
            is_recent = time.time() - os.fstat(file.fileno()).st_mtime < _SILENCE
    except OSError:
        return None
    if not launch or launch.status is not None:
        return launch
    is_kept_elsewhere = launch.is_kept and is_recent and launch.host != socket.gethostname()
    return launch._replace(is_live=is_locked or is_kept_elsewhere)


def _parse(content: bytes) -> Launch | None:
    fields: dict[str, Any] = {}
    with contextlib.suppress(ValueError, TypeError):
        for line in content.split(b"\n")[:-1]:
            fields.update(json.loads(line))
        return Launch(**{name: fields[name] for name in Launch._fields if name in fields})
    return None


def note(journal: str, **fields: object) -> None:
    with open(record_of(journal), "a", opener=private_opener) as file:
        file.write(json.dumps(fields) + "\n")


def note_end(journal: str, status: int, reason: str = "") -> None:
    os.utime(log_of(journal))  # Shows that the log, however quiet, covers the journal's latest run.
    note(journal, status=status, ended=time.time(), reason=reason)


def stop(journal: str) -> None:
    """Ask a live launch to end. If it runs as jobs, wait until they are gone."""
    note(journal, stop=True)
    deadline = time.monotonic() + _STOPPING_SECONDS
    while (launch := read_launch(journal)) and launch.as_job and launch.is_live and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    if launch and launch.jobs_folder:
        if not launch.chain().end():
            raise FarcallError(
                f"the script will not start again, but {launch.chain().dialect.name} has not shown that its jobs are "
                "gone. Give this command again, on a login node of the cluster."
            )
        if (launch := read_launch(journal)) and launch.status is None:
            note_end(journal, 130)


def latest_run(journal: str) -> LatestRun | None:
    """Return the journal's last run, or None if it cannot be read or has no run yet."""
    from ..display import summary  # It needs packages that a host may not have yet.

    with contextlib.suppress(JournalError), summary.latest_run(journal) as (found, _):
        return LatestRun(found.run, found.started, found.state)
    return None


def is_live(journal: str) -> bool:
    launch = latest_launch(journal)
    return bool(launch and launch.is_live) or has_client(journal)


def is_claimed(journal: str) -> bool:
    """Say whether a launch is live, or is being prepared."""
    with contextlib.suppress(OSError), open(record_of(journal), "rb") as record:
        if not try_lock(record, shared=True):
            return True
    return bool((launch := latest_launch(journal)) and launch.is_live)


def last_sign_of(journal: str) -> float:
    """Return when the latest launch was last known to live, by the clock of the file system."""
    with contextlib.suppress(OSError):
        return os.path.getmtime(record_of(journal))
    return time.time()


def has_client(journal: str) -> bool:
    return bool((run := latest_run(journal)) and run.state == "running")


@contextlib.contextmanager
def claim(journal: str, address: str) -> Iterator[IO[bytes]]:
    """Hold the right to launch a script with this journal, or raise if one is running.

    It gives the record for `start`.
    """
    refusal = FarcallError(f"{address} is still running. See `farcall status`, or stop it with `farcall cancel`.")
    before = read_launch(journal)
    if is_live(journal):
        raise refusal
    os.makedirs(os.path.dirname(journal), exist_ok=True)
    with open(record_of(journal), "r+b", opener=private_opener) as record:
        deadline = time.monotonic() + 1
        while not try_lock(record):  # A reader holds it for a moment.
            if time.monotonic() > deadline:
                raise refusal
            time.sleep(0.01)
        if record.read(1) not in (b"", b"{"):
            raise FarcallError(f"{record_of(journal)} is in the way. Move it, or name another journal.")
        record.seek(0)
        if (earlier := _parse(record.read())) and earlier.jobs_folder:
            # Another command may just have launched it, and let go of the lock.
            if not before or earlier.started != before.started:
                raise refusal
            earlier.chain().remove_folder()
        record.truncate(0)
        yield record


def start(
    record: IO[bytes],
    journal: str,
    words: Sequence[str],
    *,
    python: str = sys.executable,
    folder: str = os.curdir,
    env: Mapping[str, str] | None = None,
    spool: IO[bytes] | None = None,
    scheduler: str | None = None,
) -> "subprocess.Popen[bytes]":
    """Start `farcall run WORDS` under a keeper, which ends with its status. `spool` gets the output as frames.

    With the name of a back end or a site as `scheduler`, the process only queues a job there, which brings the keeper.
    """
    if scheduler:
        program = [f"{__package__}.as_job.submitter", journal, scheduler]
    else:
        program = [f"{__package__}.keeper", journal, str(spool.fileno()) if spool else ""]
    with open(log_of(journal), "ab", opener=private_opener) as log:
        fields = {"host": socket.gethostname(), "python": python, "folder": os.path.abspath(folder)}
        script = words[words.index("--") + 1]
        log.write(os.fsencode(f"--- {time.strftime('%Y-%m-%d %H:%M:%S')}: {script} is started\n"))
        log.flush()
        note(journal, started=time.time(), offset=log.tell(), script=script, as_job=bool(scheduler), **fields)
        files = [record.fileno(), *([spool.fileno()] if spool else [])] if LOCKS_ARE_INHERITED else []
        return subprocess.Popen(
            [python, "-P", "-m", *program, *words],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=folder,
            env=env,
            pass_fds=files,
            **APART,
        )


def early_failure(keeper: "subprocess.Popen[bytes]", journal: str) -> tuple[int, bytes]:
    """Waits until the script is under way. If it fails first, gives its status and the end of its output."""
    launch, deadline = read_launch(journal), time.monotonic() + _START_SECONDS
    assert launch
    if launch.as_job:
        keeper.wait()
    has_opened = False
    while (status := _status(keeper, journal)) is None and time.monotonic() < deadline:
        if not has_opened and (has_opened := _has_opened(journal, launch)):
            deadline = time.monotonic() + _GRACE_SECONDS
        time.sleep(POLL_SECONDS)
    if not status:
        return 0, b""
    with open(log_of(journal), "rb") as log:
        log.seek(max(launch.offset, os.path.getsize(log.name) - (64 << 10)))
        output = log.read()
    ended = latest_launch(journal)
    reason = (ended and ended.reason) or f"the script ended with {status}"
    return abs(status), output or f"farcall: {reason}\n".encode()


def _status(keeper: "subprocess.Popen[bytes]", journal: str) -> int | None:
    """Return the exit status of a script that was just launched, or None while it lives."""
    if keeper.poll() != 0 or not (launch := latest_launch(journal)) or not launch.as_job:
        return keeper.returncode
    if launch.is_live:
        return None
    return 2 if launch.status is None else launch.status


def await_journal(journal: str, *, patiently: bool) -> None:
    """Raise if a launched script has not opened its journal, after waiting for that if `patiently`.

    A detached script has no run in its journal until it makes its executor.
    """
    while (launch := latest_launch(journal)) and launch.is_live and patiently and not _has_opened(journal, launch):
        time.sleep(POLL_SECONDS)
    if launch and not os.path.exists(journal):
        if launch.awaited:
            raise JournalError(f"there is no journal {journal} yet. {launch.awaited}")
        state = "is running, but has not opened" if launch.is_live else "ended without opening"
        raise JournalError(f"the script {state} the journal {journal}. `farcall logs` shows its output.")


def _has_opened(journal: str, launch: Launch) -> bool:
    return bool((run := latest_run(journal)) and run.started >= launch.started)
