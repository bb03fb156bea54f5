"""One connection to a Dask scheduler. All of it runs on one event loop.

Batches go through Dask's ordinary `submit`. All else goes through the scheduler's plugin: blobs, and a long poll that
brings the workers, reports and losses.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import math
import pickle
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from pathlib import Path
from typing import Any

import dask
import dask.config
from dask.utils import parse_timedelta
from distributed import Client
from distributed.protocol import to_serialize

from ...errors import BackendError
from ...shipping import runtime
from ...shipping.runtime import FarFunction
from ...system.event_log import log
from ...system.files import read_parts
from ..base import Batch, BatchLost, Disconnected, Reply, Worker
from . import internals
from .scheduler_plugin import BATCH, BLOB, IMPLIED, SPAN, WISHES
from .targets import Target
from .worker_plugin import FAREWELL_SECONDS

CONNECTING_SECONDS = 5
CLOSING_SECONDS = 25
# A worker that is silent for this long gets no more work.
SILENCE_SECONDS = 30
_PARTS_IN_FLIGHT = 3
# Dask adds and subtracts amounts as floats. On this grid that is exact, so none leaks away.
_GRID = 2.0**-20
_RUN = FarFunction("backends.dask.worker_plugin", "run")


@dataclasses.dataclass
class PartsReference:
    """The reference to a blob in Dask's memory, whose keys are `(BLOB, token, part)`."""

    name: str
    token: str
    parts: int = 0
    upload: "asyncio.Task[bool] | None" = None
    released: bool = False


@dataclasses.dataclass
class _SentBatch:
    """A batch that has been submitted and has not ended, with the asyncio task that waits for it."""

    report: Callable[[bytes], None]
    reply: "Future[Reply]"
    task: "asyncio.Task[None]"
    # How many reports have come; and what its worker answered, while that waits for more.
    reports: int = 0
    outcome: Any = None


class _Plugin:
    """A stand-in that unpickles as the plugin of one of this folder's modules, even where farcall is not installed."""

    def __init__(self, module: str, *args: Any) -> None:
        self._recipe = FarFunction(f"backends.dask.{module}", "plugin"), (runtime.archive(), *args)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


class DaskConnection:
    """A Dask client of farcall's own, with the two plugins. Once broken it stays so, and the back end makes another.

    It is `owned` if farcall has started the cluster.
    """

    def __init__(self, target: Target, run: str, number: int, *, owned: bool) -> None:
        self.workers: Sequence[Worker] = ()
        # The batches and seconds of ready work that the driver has not submitted.
        self.backlog: tuple[int, float] = (0, 0)
        # Why the connection is of no more use.
        self.broken = ""
        self._target, self._run, self._owned = target, run, owned
        self._name = f"farcall-session-{run}-{number}"
        self._client: Any = None
        self._batches: dict[str, _SentBatch] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._uploading = asyncio.Semaphore(_PARTS_IN_FLIGHT)
        # How many batches wait for uploads. The scheduler cannot see those, so they count as backlog.
        self._held_back = 0
        self._released: list[Any] = []
        # The latest batch's request, by which the scheduler's plugin judges how many fit on a worker.
        self._request: Mapping[str, float] = {}
        self._numbers = itertools.count()

    async def open(self) -> None:
        # A client of its own: closing it frees all of the run, and the user's client is left as it was.
        client = self._client = Client(
            self._target.address,
            security=self._target.security,
            name="farcall",
            asynchronous=True,
            set_as_default=False,
            timeout=CONNECTING_SECONDS,
        )
        await asyncio.wait_for(client, CONNECTING_SECONDS + 1)
        internals.check_client(client)
        self._is_open = internals.hasten_stream(client)
        for topic in ("print", "warn"):
            client.unsubscribe_topic(topic)
        member = pickle.dumps(_Plugin("worker_plugin", self._name))
        session = pickle.dumps(_Plugin("scheduler_plugin", self._run, self._name, client.id, member, SILENCE_SECONDS))
        try:
            await internals.add_scheduler_plugin(client, self._name, session)
        except OSError:
            raise
        except Exception as error:
            raise BackendError(f"the Dask scheduler did not accept farcall's plugin: {error}") from error
        if errors := await self._ask("welcome"):
            raise BackendError(f"no Dask worker accepted farcall's plugin: {errors[0]}")
        await self._poll()
        self._spawn(self._watch())

    async def close(self) -> None:
        if not self.broken:
            self._break("the executor is closed")
            with contextlib.suppress(Exception):
                await asyncio.wait_for(self._ask("close"), CLOSING_SECONDS)
        if client := self._client:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(client.close(), 2)
            with contextlib.suppress(Exception):
                await asyncio.wait_for(client.rpc.close(), 2)

    def new_blob(self, name: str) -> PartsReference:
        return PartsReference(name, f"{self._name}/{name}/{next(self._numbers)}")

    def put(self, blob: PartsReference, path: Path) -> None:
        blob.upload = self._spawn(self._upload(blob, path))

    async def get(self, blob: PartsReference, part: int) -> Any:
        try:
            data = await self._spawn(self._ask("fetch", key=(BLOB, blob.token, part)))
        except (OSError, AttributeError, asyncio.CancelledError) as error:
            self._break(repr(error))
            raise self.disconnected() from None
        if data is None:
            raise BatchLost("a result was lost with a Dask worker", missing=[blob.name])
        return data

    def release(self, blob: PartsReference) -> None:
        blob.released = True
        if blob.upload and not blob.upload.done():
            blob.upload.add_done_callback(lambda _: self.release(blob))
        elif not self.broken:
            if not self._released:
                self._spawn(self._send_releases())
            self._released += [(BLOB, blob.token, part) for part in range(blob.parts)]

    def submit(self, batch: Batch, reply: "Future[Reply]") -> None:
        if self.broken:
            reply.set_exception(self.disconnected())
        else:
            self._batches[batch.attempt] = _SentBatch(batch.report, reply, self._spawn(self._run_batch(batch)))

    def cancel(self, attempt: str, error: Exception | None = None) -> None:
        """Drop a batch. With `error`, its future fails with that; without, nobody waits for it."""
        if sent_batch := self._batches.pop(attempt, None):
            sent_batch.task.cancel()
            if not self.broken:
                self._spawn(self._tell("drop", attempt=attempt))
            if error:
                with contextlib.suppress(InvalidStateError):
                    sent_batch.reply.set_exception(error)

    def disconnected(self) -> Disconnected:
        return Disconnected(f"lost the Dask scheduler at {self._target.address} ({self.broken})")

    async def _run_batch(self, batch: Batch) -> None:
        try:
            if (outcome := await self._compute(batch)) is None:
                await self._ask("miss", attempt=batch.attempt)
            else:
                self._land(batch.attempt, outcome)
        except Exception as error:
            if not self._is_open():
                self._break("the connection closed")
            lost = error if isinstance(error, BatchLost) else BatchLost(f"Dask lost the batch: {error!r}")
            self.cancel(batch.attempt, lost)

    def _land(self, attempt: str, outcome: Any) -> None:
        """End a batch, once the reports that its worker sent before this have come too."""
        if not (sent_batch := self._batches.get(attempt)):
            return
        sent_batch.outcome = outcome
        if sent_batch.reports < outcome.get("reports", 0):
            return
        if "lost" in outcome:
            self.cancel(attempt, BatchLost(**outcome["lost"]))
            return
        del self._batches[attempt]
        sent_batch.task.cancel()
        made = {name: PartsReference(name, *where) for name, where in outcome["made"].items()}
        if made:
            self._spawn(self._tell("accept", attempt=attempt))
        with contextlib.suppress(InvalidStateError):
            sent_batch.reply.set_result(Reply(outcome["data"], made))

    async def _compute(self, batch: Batch) -> Any:
        """Submit a batch once its blobs are uploaded. Return its outcome, or None if Dask no longer has it."""
        amounts = {name: on_grid(amount) for name, amount in batch.resources.items()}
        request = self._request = {
            self._name: 0,
            **{IMPLIED.get(name, name): amount for name, amount in amounts.items()},
            # Dask's own tasks count against the GPUs too.
            **({"GPU": amounts["GPU"]} if "GPU" in amounts else {}),
        }
        if not batch.takes_slot:
            request = {self._name: 0}
        self._held_back += 1
        try:
            failed = [name for name, b in batch.blobs.items() if b.upload and not await asyncio.shield(b.upload)]
        finally:
            self._held_back -= 1
        if failed:
            raise BatchLost("no Dask worker took the batch's input", missing=failed)
        blobs = {name: (blob.token, blob.parts) for name, blob in batch.blobs.items()}
        arguments = None, self._name, batch.attempt, batch.payload, blobs, request.get("GPU", 0), batch.takes_slot
        key = BATCH, self._name, batch.attempt
        annotations: dict[str, Any] = {"span": {"name": (SPAN,), "ids": (SPAN,)}}
        if batch.avoid or batch.duration or not batch.takes_slot:
            annotations[WISHES] = {"avoid": list(batch.avoid), "duration": batch.duration, "slot": batch.takes_slot}
        with dask.annotate(**annotations):
            future = self._client.submit(_RUN, *arguments, key=key, resources=request, retries=0)
        try:
            if error := await future.exception():
                raise error
            return None if future.cancelled() else await internals.result_if_kept(self._client, key)
        finally:
            future.release()

    async def _upload(self, blob: PartsReference, path: Path) -> bool:
        """Send a file in parts, a few at a time, and return whether all were stored."""
        parts = read_parts(path)

        async def send() -> bool:
            while not blob.released:
                async with self._uploading:
                    if (part := next(parts, None)) is None:
                        break
                    key = BLOB, blob.token, blob.parts
                    blob.parts += 1
                    if not await self._tell("store", key=key, data=to_serialize(part)):
                        return False
            return True

        sent = await asyncio.gather(*(send() for _ in range(_PARTS_IN_FLIGHT)), return_exceptions=True)
        return not blob.released and all(outcome is True for outcome in sent)

    async def _send_releases(self) -> None:
        keys, self._released = self._released, []
        await self._tell("release", keys=keys)

    async def _watch(self) -> None:
        # TCP's keep-alive notices a lost host. This is for a scheduler that is there but no longer answers.
        # One that others share may only be busy with their graphs.
        tcp_seconds = parse_timedelta(dask.config.get("distributed.comm.timeouts.tcp"))
        patience = SILENCE_SECONDS if self._owned else 4 * tcp_seconds
        try:
            while self._is_open():
                polling, waited = self._spawn(self._poll()), 0
                # Counted, since time in which this process stood still says nothing about the scheduler.
                while not (await asyncio.wait([polling], timeout=1))[0]:
                    waited += 1
                    if waited >= patience:
                        self._break(f"it has not answered for {waited} s", frozen=True)
                        return
                    if waited == SILENCE_SECONDS:
                        log.warning("the Dask scheduler at %s has not answered for %d s", self._target.address, waited)
                polling.result()
            self._break("the connection closed")
        except Exception as error:
            self._break(str(error) or repr(error))

    async def _poll(self) -> None:
        """Tell the plugin of the backlog, wait a moment for its news, and act on that."""
        batches, seconds = self.backlog
        news = await self._ask("poll", batches=batches + self._held_back, seconds=seconds, request=self._request)
        for text in news.get("warnings", ()):
            log.warning("%s", text)
        if "workers" in news:
            self.workers = [Worker(*worker) for worker in news["workers"]]
        for attempt, data in news.get("reports", ()):
            if sent_batch := self._batches.get(attempt):
                sent_batch.reports += 1
                sent_batch.report(data)
                if sent_batch.outcome:
                    self._land(attempt, sent_batch.outcome)
        for attempt, outcome in news.get("answers", ()):
            self._land(attempt, outcome)
        for attempt, loss in news.get("lost", ()):
            lost = BatchLost(**loss)
            if lost.planned and not lost.blameless:
                # The scheduler lets a retired worker go before that has had its tasks save.
                asyncio.get_running_loop().call_later(FAREWELL_SECONDS + 1, self.cancel, attempt, lost)
            else:
                self.cancel(attempt, lost)

    async def _ask(self, action: str, **arguments: Any) -> Any:
        return await internals.ask_plugin(self._client, self._name, action, arguments)

    async def _tell(self, action: str, **arguments: Any) -> Any:
        """Call the plugin as `_ask` does, but break the connection on an error instead of raising."""
        try:
            return await self._ask(action, **arguments)
        except Exception as error:
            self._break(repr(error))
            return None

    def _break(self, reason: str, *, frozen: bool = False) -> None:
        """Give the connection up, and fail every batch on it."""
        if not self.broken:
            self.broken = reason
            # A cluster of farcall's own can only have died, and one of these batches may be to blame.
            lost = BatchLost(f"the local Dask cluster {'froze' if frozen else 'died'}", blameless=frozen)
            error = lost if self._owned else self.disconnected()
            for attempt in list(self._batches):
                self.cancel(attempt, error)
            for task in self._tasks:
                task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self.broken:
            task.cancel()
        return task


def on_grid(amount: float) -> float:
    """Round an amount down to one that Dask can add and subtract without error."""
    grid = _GRID if amount < 2**20 else 1
    return max(grid, math.floor(amount / grid) * grid) if amount else 0
