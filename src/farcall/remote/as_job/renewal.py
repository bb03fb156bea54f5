"""The keeper of a script in a batch job. It queues the job's successor, and kills the script when the time is up.

The script is killed and never interrupted, because an interrupt would stop its tasks. The successor's adopts them.
"""

import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from typing import IO

from ...backends.common.pool.commands import end_of
from ...backends.common.pool.dialect import JobBrief, JobState, Refused
from ...backends.common.pool.job_variables import note_changes
from ...system.children import signal_group
from ...system.disk import path_of_open_file
from ...system.posix.children import kill_when_closed
from ...system.private import private_opener
from ...system.processes import memory_kills
from ...system.turns import try_lock
from .. import keeper, launches
from ..launches import Launch
from . import progress
from .chain import JobChain

_RETRY_SECONDS = 20
_LEAST_NOTICE, _MOST_NOTICE = 5, 120
_CANCELLED = 130
_MORE_MEMORY = "ran out of memory. Ask for more in the site's further arguments, such as --mem for sbatch"


class _Ended(Exception):
    """The launch is over, and no further job is to start its script."""

    def __init__(self, status: int, reason: str = "") -> None:
        self.status, self.reason = status, reason


class JobKeeper:
    """One job's turn at a launch."""

    def __init__(self, chain: JobChain, began: float, lifetime: float) -> None:
        self._chain, self._plan, self._dialect = chain, chain.read_plan(), chain.dialect
        self._journal, self._id = self._plan.journal, chain.dialect.allocation({}).id
        self._began, self._renew_at = began, math.inf
        self._set_clock(began + lifetime - time.time(), lifetime)
        # The scheduler writes there why it ends the job.
        self._own_log = path_of_open_file(sys.stderr.fileno())
        self._script: subprocess.Popen[bytes] | None = None
        self._is_leaving = self._has_successor = False
        self._retry_at = 0.0

    def serve(self) -> None:
        if not self._own_launch():
            if not os.path.exists(record := launches.record_of(self._journal)):
                _say(f"{socket.gethostname()} cannot see {record}. Keep the journal in a folder that the nodes share")
            return
        for name in self._dialect.warnings:
            signal.signal(signal.Signals[name], self._on_warning)
        with open(launches.log_of(self._journal), "ab", opener=private_opener) as log:
            for stream in sys.stdout, sys.stderr:
                os.dup2(log.fileno(), stream.fileno())
        with open(launches.record_of(self._journal), "r+b") as file:
            try:
                self._take_turn(file)
                return
            except _Ended as ended:
                self._note_end(ended.status, ended.reason)
            except Exception as error:  # Each successor would meet it again.
                traceback.print_exc()
                self._note_end(1, f"the script's job failed: {error}")
        with contextlib.suppress(Refused):  # A job that does start finds that it has nothing to do.
            if others := self._dialect.live_jobs().keys() - {self._id}:
                self._dialect.cancel(others)
        self._chain.remove_folder()

    def _take_turn(self, record: IO[bytes]) -> None:
        """Run the script until it is the successor's turn, or raise `_Ended`."""
        note_changes(self._plan.variables, self._chain.folder / "changes")
        self._queue_successor()
        if not (launch := self._await_turn(record)):
            return
        self._check_predecessor(launch)
        own = {"job": self._id, "job_log": self._own_log, "host": socket.gethostname(), "jobs": launch.jobs + 1}
        launches.note(self._journal, is_kept=True, first_run=progress.next_run(self._journal), **own)
        _say(f"job {self._id} on {socket.gethostname()} starts the script{' again' if launch.jobs else ''}")
        kills, (lifeline, _) = memory_kills(), os.pipe()
        script = keeper.start_script(self._journal, self._plan.words, cwd=launch.folder, pass_fds=[lifeline])
        self._script = script
        kill_when_closed(lifeline, script.pid)
        status = keeper.watch(script, self._journal, each_second=self._tick)
        if not (launch := self._own_launch()) or launch.job != self._id:
            return
        was_killed = script.returncode in (-signal.SIGKILL, -signal.SIGTERM)
        # When the job is told to end, the script's own handler may exit with any status, even 0.
        if launch.stop or not (was_killed or self._is_leaving):
            raise _Ended(status)
        if not self._is_leaving and script.returncode == -signal.SIGKILL and memory_kills() > kills:
            raise _Ended(status, f"the script {_MORE_MEMORY}")
        launches.note(self._journal, is_kept=False)

    def _note_end(self, status: int, reason: str) -> None:
        if reason:
            _say(reason)
        with contextlib.suppress(OSError):
            launches.note_end(self._journal, status, reason)

    def _own_launch(self) -> Launch | None:
        """Return the launch that this job belongs to, unless it is over or another has replaced it."""
        launch = launches.read_launch(self._journal)
        return launch if launch and launch.jobs_folder == self._dialect.folder and launch.status is None else None

    def _await_turn(self, record: IO[bytes]) -> Launch | None:
        """Wait until no other copy of the script lives. A node that the scheduler has given up may still run one."""
        while (launch := self._own_launch()) and not self._is_leaving:
            if launch.stop:
                raise _Ended(_CANCELLED)
            if not launch.is_live and not launches.has_client(self._journal) and try_lock(record):
                return launch
            self._tick()
            time.sleep(0.5)
        return None

    def _check_predecessor(self, launch: Launch) -> None:
        """Raise `_Ended` if the script should not start again."""
        # A job that the scheduler has put back in the queue has the same id and log.
        if launch.job and launch.job != self._id:
            ending = self._dialect.ending_in(end_of(launch.job_log) or "")
            if ending is JobState.CANCELLED:
                raise _Ended(_CANCELLED, f"the script's job {launch.job} was cancelled, so it is not renewed")
            if ending is JobState.OUT_OF_MEMORY:
                raise _Ended(128 + signal.SIGKILL, f"the script's job {launch.job} {_MORE_MEMORY}")
        if launch.jobs > 1 and progress.has_stalled(self._journal, launch):
            raise _Ended(
                1,
                "the script is not started again, because no task has finished, run or been queued since its last "
                "renewal. If its own work takes longer than a job, make that a task, or give a longer time",
            )

    def _tick(self) -> None:
        if not self._has_successor and time.monotonic() > self._retry_at:
            self._queue_successor()
        if self._is_due():
            self._queue_successor()  # Someone may have cancelled it, or given this job more time.
            if self._is_due():
                self._leave()
        launch = launches.read_launch(self._journal)
        if self._script and launch and (launch.jobs_folder, launch.job) != (self._dialect.folder, self._id):
            self._leave()  # This node was cut off for so long that another has taken over.

    def _is_due(self) -> bool:
        return self._has_successor and time.monotonic() > self._renew_at

    def _queue_successor(self) -> None:
        """Submit the next job unless it is there, and correct the clock by what the scheduler says of this one."""
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        try:
            jobs = self._dialect.live_jobs()
            if (own := jobs.pop(self._id, None)) and own.lifetime:
                left = self._began + own.lifetime - time.time() if own.seconds_left is None else own.seconds_left
                self._set_clock(left, own.lifetime)
            self._has_successor = any(listing.state is JobState.QUEUED for listing in jobs.values())
            if not self._has_successor:
                self._chain.submit(self._plan)
                self._has_successor = True
        except Refused as refusal:
            if not refusal.may_pass and not self._script:
                raise _Ended(2, f"the script's job cannot submit jobs from {socket.gethostname()}: {refusal}") from None
            _say(f"the script's next job could not be queued for now: {refusal}")

    def _set_clock(self, seconds_left: float, lifetime: float) -> None:
        self._renew_at = time.monotonic() + seconds_left - min(_LEAST_NOTICE + lifetime / 100, _MOST_NOTICE)

    def _on_warning(self, number: int, _: object) -> None:
        self._leave()
        if number != signal.SIGTERM:  # A node that shuts down sends that too, so it says nothing of the cause.
            with contextlib.suppress(OSError), open(self._own_log, "a") as log:
                print(f"the job got {signal.Signals(number).name}", file=log)

    def _leave(self) -> None:
        self._is_leaving = True
        if self._script and self._script.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                signal_group(self._script, "SIGKILL")


def _say(words: str) -> None:
    with contextlib.suppress(OSError):
        print(f"farcall: {words}", file=sys.stderr, flush=True)


def main(folder: str, dialect_address: str, began: str, brief: str) -> None:
    JobKeeper(JobChain(dialect_address, folder), int(began), JobBrief.decode(brief).lifetime).serve()


if __name__ == "__main__":
    # The status is never the script's, because Grid Engine takes 99 and 100 as orders.
    main(*sys.argv[1:])
