"""Follows the jobs of one connection, with one poll of the server and one of the folder for all of them."""

import collections
import dataclasses
import pickle
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from ...errors import BackendError
from ..base import Batch, BatchLost, Reply
from .folder import RunFolder
from .server import Server
from .tasks import why_unfit

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 0.5
_FEWEST_SLOTS = 2
_PEAK_SECONDS = 30
_STOPPING_SECONDS, _QUEUED_SECONDS = 12, 1


@dataclasses.dataclass
class _Job:
    id: int
    attempt: str
    report: Callable[[bytes], None]
    # None once the batch is answered or cancelled; the job is still followed to its end.
    future: "Future[Reply] | None"
    started: bool = False
    ended_at: float | None = None


class Jobs:
    def __init__(self, server: Server, folder: RunFolder, file_wait: float) -> None:
        self._server, self._folder, self._file_wait = server, folder, file_wait
        self._lock = threading.RLock()
        self._jobs: dict[str, _Job] = {}
        self._changed_at = time.monotonic()
        self._peaks: collections.deque[tuple[float, int]] = collections.deque()
        self._answered = self._stopped = False
        self._failure: BackendError | None = None
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="farcall-hyperqueue", daemon=True)
        self._thread.start()

    def slots(self) -> int:
        """The most batches that lately ran at once; more while none has had to wait, to find the limit."""
        with self._lock:
            self._raise_failure()
            peak = self._peaks[0][1] if self._peaks else 0
            started = [job.started for job in self._jobs.values() if job.future]
        room_for_more = len(started) >= max(_FEWEST_SLOTS, peak) and all(started)
        return 4 * len(started) if room_for_more else max(_FEWEST_SLOTS, peak)

    def submit(self, key: str, batch: Batch, command: list[str], amounts: dict[str, str]) -> "Future[Reply]":
        future: Future[Reply] = Future()
        job = _Job(0, batch.attempt, batch.report, future)
        self._folder.order(key, batch)
        with self._lock:
            self._jobs[key] = job  # Before it can start, so that its first file is known.
        try:
            self._raise_failure()
            job.id = self._server.submit("farcall", command, amounts)
        except BackendError as error:
            self._fail(error)
            raise
        self._changed_at = time.monotonic()
        self._wake.set()
        return future

    def cancel(self, attempt: str | None = None) -> None:
        """Cancel one batch, or all."""
        with self._lock:
            for key, job in self._jobs.items():
                if job.future and attempt in (None, job.attempt):
                    job.future = None
                    self._folder.cancel(key)

    def close(self, *, wait: bool) -> None:
        self.cancel()
        began = self._changed_at = time.monotonic()
        self._wake.set()
        while wait and self._jobs and not self._failure and time.monotonic() < began + _STOPPING_SECONDS:
            with self._lock:
                running = any(job.started for job in self._jobs.values())
            if not running and time.monotonic() > self._changed_at + _QUEUED_SECONDS:
                break
            time.sleep(_SHORTEST_PAUSE)
        self._stopped = True
        self._wake.set()
        self._server.close()
        self._thread.join(5)

    def _raise_failure(self) -> None:
        if self._failure:
            raise type(self._failure)(str(self._failure))

    def _follow(self) -> None:
        try:
            while not self._stopped:
                self._wake.clear()
                self._look()
                quiet = time.monotonic() - self._changed_at if self._jobs else 60
                self._wake.wait(min(max(quiet / 20, _SHORTEST_PAUSE), _LONGEST_PAUSE))
        except BackendError as error:
            self._fail(error)
        except Exception as error:
            self._fail(BackendError(f"cannot follow the jobs on HyperQueue: {error!r}"))

    def _look(self) -> None:
        with self._lock:
            ids = [job.id for job in self._jobs.values() if job.id and job.ended_at is None]
        # The server first: the reply of a job that it calls ended has been written.
        ended = self._server.ended(ids)
        for key, kind, data in self._folder.take_replies():
            self._receive(key, kind, data)
        now = time.monotonic()
        with self._lock:
            jobs = list(self._jobs.items())
        for key, job in jobs:
            if job.id in ended:
                job.ended_at = self._changed_at = now
                if error := ended[job.id]:
                    self._settle(job, self._loss(error))
            if job.ended_at is not None:
                if now > job.ended_at + self._file_wait:
                    text = f"its reply did not show in {self._folder.path} within {self._file_wait:g} s"
                    self._settle(job, BatchLost(f"a HyperQueue task ended, but {text}"))
                if not job.future:
                    self._folder.forget(key)
                    with self._lock:
                        del self._jobs[key]
        self._note_running(now, sum(job.started for _, job in jobs if job.future))

    def _receive(self, key: str, kind: str, data: bytes) -> None:
        job = self._jobs.get(key)
        if kind == "reply":
            self._changed_at = time.monotonic()
            reply, names = pickle.loads(data)
            if reply is None:
                if job:
                    self._settle(job, BatchLost(f"a worker misses files in {self._folder.path}", names))
                return
            self._answered = True
            for name in names:
                self._folder.adopt(name)
            if not (job and self._settle(job, Reply(reply, {name: name for name in names}))):
                for name in names:
                    self._folder.release(name)
        elif job and kind == "started":
            job.started = True
        elif job and job.future:
            job.report(data)

    def _loss(self, error: str) -> BackendError:
        if not (unfit := why_unfit(error)):
            return BatchLost(f"HyperQueue lost a task: {error.strip()}")
        # Where some workers are fit, the batch can run on one of them.
        others_fit = self._answered or any(job.started for job in list(self._jobs.values()))
        return BatchLost(unfit) if others_fit else BackendError(unfit)

    def _settle(self, job: _Job, outcome: Reply | BackendError) -> bool:
        with self._lock:
            future, job.future = job.future, None
        if future and isinstance(outcome, Reply):
            future.set_result(outcome)
        elif future and isinstance(outcome, BackendError):
            future.set_exception(outcome)
        return future is not None

    def _fail(self, error: BackendError) -> None:
        with self._lock:
            self._failure = self._failure or error
            jobs = list(self._jobs.items())
        for key, job in jobs:
            if self._settle(job, self._failure):
                self._folder.cancel(key)

    def _note_running(self, now: float, count: int) -> None:
        """Keep the highest recent count at the front. An idle spell says nothing of the cluster's size."""
        if count:
            with self._lock:
                while self._peaks and self._peaks[-1][1] <= count:
                    self._peaks.pop()
                self._peaks.append((now, count))
                while self._peaks[0][0] < now - _PEAK_SECONDS:
                    self._peaks.popleft()
