"""The back end: it places each batch, as one dispy job, on a node that has room for it."""

import logging
import os
import shutil
import threading
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ...errors import BackendError
from ..base import Backend, Batch, Disconnected, Reply, Settings, Worker
from .addresses import parse
from .jobs import FileReference, Job
from .node import DispyNode
from .session import Session

logger = logging.getLogger(__name__)

SECRET_VARIABLE = "FARCALL_DISPY_SECRET"

_CONNECT_SECONDS = 30.0
# How long the first node that is ready waits for the others.
_STRAGGLER_SECONDS = 3.0
# Enough for a node to notice that its last client was killed, or to be set up again.
_TURNOVER_SECONDS = 6.0
_CLOSE_SECONDS = 25.0
_SLACK = 1e-9


class DispyBackend(Backend):
    """Keeps a `DispyNode` for each address, and the batches that wait for room on one."""

    overhead = 0.01
    puts_in_parallel = submits_at_once = True
    lacks = {"GPU": "dispy nodes offer only CPUs and memory"}  # noqa: RUF012

    def __init__(self, settings: Settings) -> None:
        secret = _secret(settings)
        addresses = parse(settings.target)
        self._lock = threading.Condition()
        self._waiting: list[Job] = []
        self._placed: dict[str, tuple[Session, Job]] = {}
        self._served_at = time.monotonic()
        self._nodes = [DispyNode(address, secret, settings.folder, self._place) for address in addresses]
        try:
            for node in self._nodes:
                node.start()
            self._wait_for_nodes()
        except BaseException:
            self.close()
            raise

    @classmethod
    def options_for(cls, target: Any) -> Collection[str]:
        return ("secret",)

    @property
    def grows(self) -> bool:  # type: ignore[override]
        return len(self._sessions()) < len(self._nodes)

    def workers(self) -> Sequence[Worker]:
        sessions = self._sessions()
        if sessions:
            self._served_at = time.monotonic()
        elif time.monotonic() > self._served_at + _TURNOVER_SECONDS:
            with self._lock:
                waiting, self._waiting = self._waiting, []
            for job in waiting:
                job.settle(Disconnected(self._troubles(self._nodes)))
            raise Disconnected(self._troubles(self._nodes))
        return [Worker(session.name, session.cpus, session.totals) for session in sessions]

    def put(self, name: str, path: Path) -> Any:
        return FileReference(name, path, path.stat().st_size)

    def fetch(self, reference: FileReference, path: Path) -> None:
        # Results are delivered into the scratch folder, where the driver finds them and later removes them.
        if path != reference.path:
            shutil.copyfile(reference.path, path)

    def release(self, reference: FileReference) -> None:
        reference.released = True
        for session in self._sessions():
            session.release(reference)

    def submit(self, batch: Batch) -> "Future[Reply]":
        order = {"kind": "batch", "attempt": batch.attempt, "payload": batch.payload}
        job = Job(order, dict(batch.blobs), batch.resources, batch.report, batch.avoid, batch.duration)
        attempt = batch.attempt
        job.future.add_done_callback(lambda _: self._placed.pop(attempt, None))
        with self._lock:
            self._waiting.append(job)
            self._place()
        return job.future

    def cancel(self, attempt: str) -> None:
        with self._lock:
            self._waiting = [job for job in self._waiting if job.order["attempt"] != attempt]
            placed = self._placed.get(attempt)
        if placed:
            placed[0].cancel(placed[1])

    def reconnect(self) -> None:
        with self._lock:
            self._waiting.clear()
            attempts = list(self._placed)
        for attempt in attempts:
            self.cancel(attempt)
        for session in self._sessions():
            session.release_all()
        if not self._sessions():
            raise Disconnected(self._troubles(self._nodes))

    def close(self) -> None:
        with self._lock:
            self._waiting.clear()
        for node in self._nodes:
            node.begin_closing()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for node in self._nodes:
            node.wait_until_closed(deadline)

    def _sessions(self) -> list[Session]:
        return [session for node in self._nodes if (session := node.session) and not session.end]

    def _wait_for_nodes(self) -> None:
        """Wait until the nodes are ready or have said why not. One is enough, but a mistake such as a wrong secret is
        raised.
        """
        started = time.monotonic()
        deadline = started + _CONNECT_SECONDS
        with self._lock:
            while time.monotonic() < deadline:
                patient = time.monotonic() < started + _TURNOVER_SECONDS
                absent = [(node, node.trouble) for node in self._nodes if not node.session]
                if mistaken := [node for node, trouble in absent if trouble and trouble.mistake]:
                    raise BackendError(self._troubles(mistaken))
                if all(trouble and not (trouble.busy and patient) for _, trouble in absent):
                    break
                if self._sessions():
                    deadline = min(deadline, time.monotonic() + _STRAGGLER_SECONDS)
                self._lock.wait(0.1)
        if not self._sessions():
            raise BackendError(self._troubles(self._nodes))
        self._served_at = time.monotonic()
        if missing := [node for node in self._nodes if not node.session]:
            logger.warning("%s A node joins the run as soon as it can.", self._troubles(missing))

    @staticmethod
    def _troubles(nodes: list[DispyNode]) -> str:
        """Return a message that says why each of these nodes is not in use."""
        lines = [f"cannot use dispy node {node.address}: {node.trouble or 'it has not answered yet'}" for node in nodes]
        lines = [line if line.endswith("?") else f"{line}." for line in lines]
        return "\n".join(lines if len(lines) <= 6 else [*lines[:5], f"Nor {len(lines) - 5} more nodes."])

    def _place(self) -> None:
        """Start what fits, in order. A job that must wait keeps later ones off one node that can hold it."""
        with self._lock:
            self._lock.notify_all()
            if not self._waiting:
                return
            sessions = self._sessions()
            rooms = {
                session: _room(session) for session in sessions if not (session.is_unresponsive or session.leaving_at)
            }
            for job in list(self._waiting):
                if not any(room["slots"] > 0 for room in rooms.values()):
                    break
                able = [session for session in _suited(job, sessions) if session in rooms]
                free = [session for session in able if rooms[session]["slots"] > 0 and _fits(job, rooms[session])]
                if not free:
                    if able:
                        del rooms[able[0]]
                    continue
                session = max(free, key=lambda one: (sum(map(one.holds, job.blobs.values())), rooms[one]["CPU"]))
                attempt = job.order["attempt"]
                self._placed[attempt] = session, job
                if session.add(job):
                    self._waiting.remove(job)
                    rooms[session] = _room(session)
                else:
                    del self._placed[attempt], rooms[session]


def _room(session: Session) -> dict[str, float]:
    """Return what is free on a node, with its free CPUs of dispy's own under "slots"."""
    jobs = session.jobs()
    room = {name: total - sum(job.resources.get(name, 0) for job in jobs) for name, total in session.totals.items()}
    return {**room, "slots": session.cpus - len(jobs)}


def _suited(job: Job, sessions: list[Session]) -> list[Session]:
    """Return the nodes that could run the job and meet its wishes. If none meets them, any may take it and hand it
    back.
    """
    able = [session for session in sessions if _fits(job, session.totals)]
    allowed = [session for session in able if session.name not in job.avoid]
    return [session for session in allowed if session.ends_at >= time.monotonic() + job.duration] or allowed or able


def _fits(job: Job, amounts: dict[str, float]) -> bool:
    return all(amount <= amounts.get(name, 0) + _SLACK for name, amount in job.resources.items())


def _secret(settings: Settings) -> str:
    if unknown := sorted(set(settings.options) - {"secret"}):
        raise TypeError(f"the dispy back end has no option {unknown[0]!r}; its only option is 'secret'")
    if settings.workers is not None or settings.resources:
        raise BackendError(
            "workers= and resources= size a pool that farcall starts, and it starts no dispy nodes. "
            "Size each node with dispynode's --cpus."
        )
    secret = settings.options.get("secret")
    if secret is None:
        return os.environ.get(SECRET_VARIABLE, "")
    if not isinstance(secret, str):
        raise TypeError(f"secret must be a str, not {type(secret).__name__}")
    return secret
