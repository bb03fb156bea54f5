"""One run on one node, from its set-up until either side loses the other."""

import contextlib
import errno
import math
import os
import pickle
import threading
import time
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from ...errors import BackendError
from ..base import BatchLost, Reply
from . import wire
from .jobs import FileReference, Job

# A job that the keeper has not seen after so many pulses died before it got there.
_MOST_MISSED_PULSES = 10
# The node's signal is lost on a job that is younger.
_STARTING_SECONDS = 0.1


class Session:
    """The client's record of the jobs and blobs on one node, with a thread that sends them.

    It is safe from any thread: the listener brings it the node's messages through the `take_*` methods. `changed` is
    called, with no lock held, when there may be room for a job.
    """

    def __init__(self, computation: wire.Computation, name: str, folder: Path, changed: Callable[[], None]) -> None:
        self.computation, self.name = computation, name
        self.cpus = 0
        self.totals: dict[str, float] = {}
        # Whether the last request went unanswered, and whether a pulse has come since someone last looked.
        self.is_unresponsive = self.pulsed = False
        self.ever_replied = False
        self.last_job_at = time.monotonic()
        # When the node's service ends, and when it was found to be shutting down.
        self.ends_at = math.inf
        self.leaving_at: float | None = None
        # Why it ended.
        self.end = ""
        self._folder, self._changed = folder, changed
        self._lock = threading.Lock()
        self._jobs: dict[int, Job] = {}
        # The blobs on the node, and those that the next job will remove.
        self._held: set[str] = set()
        self.released: list[str] = []
        self._outbox: SimpleQueue[Job | None] = SimpleQueue()
        threading.Thread(target=self._send_all, name="farcall-dispy-sender", daemon=True).start()

    def jobs(self) -> list[Job]:
        with self._lock:
            return list(self._jobs.values())

    def holds(self, blob: FileReference) -> bool:
        return blob.name in self._held

    def add(self, job: Job) -> bool:
        """Queue a job for sending, and return whether the session still takes any."""
        with self._lock:
            if not self.end:
                job.uid = self.computation.new_job_id()
                self._jobs[job.uid] = job
                self._outbox.put(job)
            return not self.end

    def release(self, blob: FileReference) -> None:
        with self._lock:
            if self.holds(blob):
                self._held.remove(blob.name)
                self.released.append(blob.name)

    def release_all(self) -> None:
        with self._lock:
            self.released += self._held
            self._held = set()

    def lose(self, job: Job, reason: str, *, blameless: bool = False) -> None:
        """Fail a job as lost, so that the driver sends its batch again."""
        message, planned = f"dispy node {self.name}: {reason}", self.leaving_at is not None
        self._fail(job, BatchLost(message, worker=self.name, blameless=blameless or not job.sent_at, planned=planned))

    def cancel(self, job: Job) -> None:
        if not job.over:
            self.lose(job, "the batch was cancelled")
            self._terminate_soon(job)

    def finish(self, reason: str, *, blameless: bool = False) -> None:
        """End the session, and lose all its jobs."""
        with self._lock:
            self.end = self.end or reason
            jobs, self._jobs = self._jobs, {}
            self._outbox.put(None)
        for job in jobs.values():
            self.lose(job, self.end, blameless=blameless)

    def reconcile(self) -> None:
        """Compare records with the node, and get back the CPUs of jobs that are over. Raises OSError."""
        sent = [job for job in self.jobs() if job.sent_at]
        listed = self.computation.jobs()
        for job in sent:
            # One odd round proves nothing: the job may be ending just now.
            job.odd_rounds = job.odd_rounds + 1 if job.over or job.uid not in listed else 0
            if job.odd_rounds > 1 and job.uid in listed:
                self.computation.terminate_job(job.uid)
            elif job.odd_rounds > 1:
                self.lose(job, "it no longer has the job")
                self._forget(job)
        for uid in listed - {job.uid for job in [*sent, *self.jobs()]}:
            self.computation.terminate_job(uid)

    def take_pulse(self, living: list[int], ended: list[int]) -> None:
        """Take the keeper's list of the jobs that it serves, and of those that have broken off."""
        self.pulsed = True
        for job in self.jobs():
            if job.sent_at and not job.over:
                job.missed_pulses = 0 if job.uid in living else job.missed_pulses + 1
            if not job.over and (job.uid in ended or job.missed_pulses > _MOST_MISSED_PULSES):
                self.lose(job, "the job's process died")
                self._terminate_soon(job)

    def take_notice(self, uid: int | None) -> bool:
        """A job or the keeper was told to end. Return whether that was the node's doing, and not a cancellation."""
        if uid is not None and ((job := self._jobs.get(uid)) is None or job.over):
            return False
        self.leaving_at = self.leaving_at or time.monotonic()
        return True

    def take_file(self, uid: int, name: str, receive: Callable[[Path], None]) -> bool:
        """Receive a result file of a job, and return whether it was wanted and stored."""
        job = self._jobs.get(uid)
        if job is None or job.over:
            return False
        # A transfer that the node gave up may still be under way here, beside its repetition.
        draft = self._folder / f"{os.urandom(8).hex()}.part"
        try:
            receive(draft)
            with self._lock:
                if job.over:
                    return False
                path = draft.replace(self._folder / name)
                job.arrivals[name] = FileReference(name, path, path.stat().st_size)
                return True
        except OSError as error:
            if error.filename or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                self._fail(job, BackendError(f"cannot store a result on the client: {error}"))
            return False
        finally:
            draft.unlink(missing_ok=True)

    def take_reply(self, reply: wire.JobReply) -> bool:
        """Take a report, an answer or the end of a job. Return whether to acknowledge it."""
        self.ever_replied = True
        job = self._jobs.get(reply.uid)
        if job is None:
            return reply.final
        message = pickle.loads(reply.result)
        if reply.final:
            self.last_job_at = time.monotonic()
            if not job.over:
                kind, text = message or ("", reply.exception or "the node ended the job")
                self._take_failure(job, kind, text)
            self._forget(job)
        elif "report" in message:
            if not job.over:
                job.report(message["report"])
        else:
            self._take_answer(job, message)
        return reply.final or job.answered or not job.over

    def _take_failure(self, job: Job, kind: str, text: str) -> None:
        if kind == "mismatch":
            self._fail(job, BackendError(text))
        elif kind == "keeper":
            self.finish(text)
        else:
            self.lose(job, text)

    def _take_answer(self, job: Job, message: dict[str, Any]) -> None:
        if "limit" in message:
            self._fail(job, BackendError(f"dispy node {self.name}: {message['limit']}"))
            return
        if "error" in message:
            self.lose(job, f"it cannot run a worker process: {message['error']}")
            return
        if "absent" in message:
            with self._lock:
                self._held.difference_update(message["absent"])
            self.lose(job, "files of the run were removed there")
            return
        with self._lock:
            if job.over:
                return
            made = {name: job.arrivals[name] for name in message.get("made", ())}
            self._held.update(made)
            job.over = job.answered = True
        job.settle(Reply(message["data"], made) if "data" in message else message)

    def _fail(self, job: Job, error: BackendError) -> None:
        with self._lock:
            if job.over:
                return
            job.over = True
            self.released += job.order.get("released", ())
        for blob in job.arrivals.values():
            blob.path.unlink(missing_ok=True)
        job.settle(error)

    def _forget(self, job: Job) -> None:
        with self._lock:
            self._jobs.pop(job.uid, None)
        self._changed()

    def _terminate_soon(self, job: Job) -> None:
        """Ask the node to end a job, once and without waiting. If that fails, `reconcile` tries again."""

        def terminate() -> None:
            with contextlib.suppress(OSError):
                self.computation.terminate_job(job.uid)

        if job.sent_at:
            timer = threading.Timer(job.sent_at + _STARTING_SECONDS - time.monotonic(), terminate)
            timer.name, timer.daemon = "farcall-dispy-cancel", True
            with contextlib.suppress(RuntimeError):
                timer.start()

    def _send_all(self) -> None:
        while job := self._outbox.get():
            try:
                self._send(job)
            except wire.Forgotten:
                self.finish("it has forgotten this client")
            except wire.FileRefused as error:
                self._fail(job, BackendError(f"dispy node {self.name}: {error}"))
            except OSError as error:
                self.is_unresponsive = True
                self.lose(job, f"it did not take the job ({error})")
            except Exception as error:
                self._fail(job, BackendError(f"cannot send a job to dispy node {self.name}: {error!r}"))
            if not job.sent_at:
                self._forget(job)
            del job

    def _send(self, job: Job) -> None:
        """Upload what the node lacks of a job's blobs, and start the job once the node has a free CPU."""
        order, blobs = job.order, job.blobs
        for blob in blobs.values():
            if not job.over and not self.holds(blob):
                self._upload(job, blob)
        with self._lock:
            if job.over:
                return
            order["released"], self.released = self.released, []
        order["blobs"] = {name: blob.size for name, blob in blobs.items()}
        pause = 0.005
        # Another executor may have the CPUs, or the jobs of a client that has just died.
        while not job.over:
            if self.computation.start_job(job.uid, order):
                job.sent_at = time.monotonic()
                if job.over and not job.answered:
                    self._terminate_soon(job)
                return
            time.sleep(pause)
            pause = min(2 * pause, 0.2)

    def _upload(self, job: Job, blob: FileReference) -> None:
        try:
            if not self.computation.send_file(blob.path, blob.name, lambda: not job.over):
                return
        except wire.Unreadable as error:
            self._fail(job, BatchLost(f"a file of the run is gone from the client: {error}", [blob.name]))
            return
        with self._lock:
            self._held.add(blob.name)
            # A release that still waits would remove what has just been sent.
            self.released = [name for name in self.released if name != blob.name]
        if blob.released:
            self.release(blob)
