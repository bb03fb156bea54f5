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
from ..common.spool.client import Spool
from ..common.spool.command import why_unfit
from .server import Server

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.003, 0.5
_SERVER_PAUSE = 0.05
_FEWEST_SLOTS = 2
_PEAK_SECONDS = 30
_STOPPING_SECONDS, _QUEUED_SECONDS = 12, 1


@dataclasses.dataclass
class _Pending:
    attempt: str
    report: Callable[[bytes], None]
    future: "Future[Reply]"
    # The key of the job that runs it: its own, or an earlier one.
    runner: str | None = None


class JobTracker:
    """A batch and the job that was submitted for it have one key, but either may end first."""

    def __init__(self, server: Server, spool: Spool, file_wait: float) -> None:
        self._server, self._spool, self._file_wait = server, spool, file_wait
        self._lock = threading.RLock()
        self._pending: dict[str, _Pending] = {}
        # JobTracker that have not ended, with their ids; those of them that took a batch; when and how others ended.
        self._live: dict[str, int] = {}
        self._runners: set[str] = set()
        self._ended: collections.OrderedDict[str, tuple[float, str | None]] = collections.OrderedDict()
        self._changed_at = self._ask_at = time.monotonic()
        self._peaks: collections.deque[tuple[float, int]] = collections.deque()
        self._any_started = self._stopped = False
        self._failure: BackendError | None = None
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="farcall-hyperqueue", daemon=True)
        self._thread.start()

    def slots(self) -> int:
        """The most batches that lately ran at once; more while none has to wait, to find the limit."""
        with self._lock:
            self._raise_failure()
            peak = max(_FEWEST_SLOTS, self._peaks[0][1] if self._peaks else 0)
            room_for_more = len(self._pending) >= peak and all(batch.runner for batch in self._pending.values())
            return 4 * len(self._pending) if room_for_more else peak

    def submit(self, key: str, batch: Batch, command: list[str], amounts: dict[str, str]) -> "Future[Reply]":
        future: Future[Reply] = Future()
        with self._lock:
            self._raise_failure()
            # Before the order is written, because a running task may take it at once.
            self._pending[key], self._live[key] = _Pending(batch.attempt, batch.report, future), 0
        try:
            self._spool.order(key, batch)
            job = self._server.submit("farcall", command, amounts)
        except BackendError as error:
            self._fail(error)
            raise
        with self._lock:
            self._live[key] = job
        self._changed_at = time.monotonic()
        self._wake.set()
        return future

    def cancel(self, attempt: str | None = None) -> None:
        """Cancel one batch, or all."""
        with self._lock:
            for key in [key for key, batch in self._pending.items() if attempt in (None, batch.attempt)]:
                self._drop(key)

    def close(self, *, wait: bool) -> None:
        self.cancel()
        began = self._changed_at = time.monotonic()
        self._wake.set()
        while wait and self._live and not self._failure and time.monotonic() < began + _STOPPING_SECONDS:
            if not self._runners and time.monotonic() > self._changed_at + _QUEUED_SECONDS:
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
                # The server first: the replies of a job that it calls ended have been written.
                if time.monotonic() > self._ask_at:
                    self._ask_server()
                for key, kind, data in self._spool.take_replies():
                    self._receive(key, kind, data)
                self._judge()
                quiet = time.monotonic() - self._changed_at
                self._wake.wait(min(max(quiet / 20, _SHORTEST_PAUSE), _LONGEST_PAUSE))
        except BackendError as error:
            self._fail(error)
        except Exception as error:
            self._fail(BackendError(f"cannot follow the jobs on HyperQueue: {error!r}"))

    def _ask_server(self) -> None:
        began = time.monotonic()
        with self._lock:
            keys = {job: key for key, job in self._live.items() if job}
        for job, error in self._server.ended(list(keys)).items():
            key, self._changed_at = keys[job], time.monotonic()
            with self._lock:
                del self._live[key]
                self._runners.discard(key)
                self._ended[key] = self._changed_at, error
            self._spool.forget_claim(key)
        now = time.monotonic()
        self._ask_at = now + min(max(_SERVER_PAUSE, 10 * (now - began)), 5)

    def _receive(self, key: str, kind: str, data: bytes) -> None:
        batch = self._pending.get(key)
        if kind == "started":
            self._any_started, runner = True, data.decode()
            if runner in self._live:
                self._runners.add(runner)
            if batch:
                batch.runner = runner
        elif kind == "reply":
            self._changed_at = time.monotonic()
            reply, names = pickle.loads(data)
            if reply is None:
                self._lose(key, BatchLost(f"a worker misses files in {self._spool.path}", names))
                return
            for name in names:
                self._spool.adopt(name)
            with self._lock:
                batch = self._pending.pop(key, None)
            if batch:
                batch.future.set_result(Reply(reply, {name: name for name in names}))
            else:
                for name in names:
                    self._spool.release(name)
            self._spool.withdraw(key)
        elif batch:
            batch.report(data)

    def _judge(self) -> None:
        """A batch is lost when the job that runs it has failed, or has ended and no reply shows."""
        now = time.monotonic()
        with self._lock:
            pending = list(self._pending.items())
        for key, batch in pending:
            if (job := batch.runner or key) not in self._live:
                ended_at, error = self._ended.get(job, (None, None))
                if error:
                    self._lose(key, self._loss(error))
                elif ended_at is None or now > ended_at + self._file_wait:
                    text = f"its reply did not show in {self._spool.path} within {self._file_wait:g} s"
                    self._lose(key, BatchLost(f"a HyperQueue task ended, but {text}"))
        while self._ended and next(iter(self._ended.values()))[0] < now - self._file_wait:
            self._ended.popitem(last=False)
        self._note_running(now, sum(bool(batch.runner) for _, batch in pending))

    def _loss(self, error: str) -> BackendError:
        if not (unfit := why_unfit(error)):
            return BatchLost(f"HyperQueue lost a task: {error.strip()}")
        # Where some workers are fit, the batch can run on one of them.
        return BatchLost(unfit) if self._any_started else BackendError(unfit)

    def _drop(self, key: str) -> _Pending | None:
        with self._lock:
            if key in self._live:
                self._spool.claim(key)
            self._spool.withdraw(key)
            return self._pending.pop(key, None)

    def _lose(self, key: str, error: BackendError) -> None:
        if batch := self._drop(key):
            batch.future.set_exception(error)

    def _fail(self, error: BackendError) -> None:
        with self._lock:
            self._failure = self._failure or error
            keys = list(self._pending)
        for key in keys:
            self._lose(key, self._failure)

    def _note_running(self, now: float, count: int) -> None:
        """Keep the highest recent count at the front. An idle spell says nothing of the cluster's size."""
        if count:
            with self._lock:
                while self._peaks and self._peaks[-1][1] <= count:
                    self._peaks.pop()
                self._peaks.append((now, count))
                while self._peaks[0][0] < now - _PEAK_SECONDS:
                    self._peaks.popleft()
