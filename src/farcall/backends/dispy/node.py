"""Keeps one listed node in the run: sets it up, watches it, and sets it up again whenever it is lost."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...errors import BackendError
from ...shipping import runtime
from ..base import BatchLost
from . import listener, wire
from .addresses import Address
from .jobs import Job
from .session import Session

logger = logging.getLogger(__name__)

PYTHON = "{}.{}".format(*sys.version_info)

# A node that is silent for this long is given up, with its batches. A shorter silence costs nothing.
PATIENCE_SECONDS = 20.0
_ROUND_SECONDS = 1.0
# A node forgets a client from which it has had no job for its --zombie_interval, which is a minute or more.
_IDLE_SECONDS = 20.0
_START_SECONDS = 15.0
_STOP_SECONDS = 12.0
# A node that is shutting down kills the jobs that are left after this long.
_LEAVING_SECONDS = 6.0


class DispyNode:
    """One address of the URL, with a thread that has a `Session` there whenever that is possible."""

    def __init__(self, address: Address, secret: str, folder: Path, changed: Callable[[], None]) -> None:
        self.address = address
        # The session while it can take batches, and otherwise why there is none.
        self.session: Session | None = None
        self.trouble: wire.Unusable | None = None
        self._secret, self._folder, self._changed = secret, folder, changed
        self._claimed = False
        self._unclosed: wire.Computation | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="farcall-dispy-node", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def begin_closing(self) -> None:
        self._closing.set()

    def wait_until_closed(self, deadline: float) -> None:
        if self._claimed:
            self._thread.join(max(0, deadline - time.monotonic()))
        listener.leave(self)

    def _keep(self) -> None:
        pause = 0.0
        while not self._closing.wait(pause):
            pause = min(2 * pause + 0.1, 2)
            try:
                self._attend()
                pause = 0.1
            except wire.Unusable as trouble:
                self._note(trouble)
            except Exception as error:
                self._note(wire.Unusable(f"it failed while being set up ({error!r})"))
        listener.leave(self)

    def _note(self, trouble: wire.Unusable) -> None:
        if str(trouble) != str(self.trouble):
            # The first attempt's trouble is reported when connecting.
            level = logging.WARNING if trouble.mistake and self.trouble else logging.INFO
            logger.log(level, "dispy node %s is not in use: %s", self.address, trouble)
        self.trouble = trouble.with_traceback(None)
        self._changed()

    def _attend(self) -> None:
        """Go through one session: set it up, watch it until it is lost or the run closes, and clear it away."""
        computation = wire.Computation(self.address, self._secret)
        self._close_last()
        replies = listener.listen(self, computation.local_host, self.address.port - 1)
        session = Session(computation, str(self.address), self._folder, self._changed)
        replies.recipients[computation.token] = session
        self._claimed = True
        try:
            if self._closing.is_set():
                return
            self._unclosed = computation
            self._set_up(session, replies.port)
            if self.trouble:
                logger.info("dispy node %s has joined", self.address)
            self.session, self.trouble = session, None
            self._changed()
            self._watch(session)
            self.session = None
            if session.end:
                logger.warning("lost dispy node %s: %s", self.address, session.end)
                self._note(wire.Unusable(session.end))
            elif not session.is_unresponsive:
                self._stop(session)
        finally:
            self.session = None
            session.finish("the run has left it")
            del replies.recipients[computation.token]
            self._close_last()
            self._claimed = False

    def _close_last(self) -> None:
        """Close the last computation on the node. Its keeper does that too, unless it is the keeper that died."""
        if self._unclosed:
            try:
                self._unclosed.close()
            except ConnectionError:
                pass
            except OSError:
                return
            self._unclosed = None

    def _set_up(self, session: Session, port: int) -> None:
        """Claim the node and start its keeper, or raise `Unusable` with the likeliest cause."""
        computation = session.computation
        session.cpus = computation.open(port)
        config = {
            "name": session.name,
            "cpus": session.cpus,
            "token": computation.token,
            "computation": computation.id,
            "client": (computation.local_host, port),
            "close": (computation.node, computation.close_request()),
        }
        versions = {"Python": PYTHON, "dispy": wire.VERSION}
        farcall = {"bootstrap": runtime.bootstrap_source(), "archive": runtime.archive()}
        job = Job({"kind": "start", "versions": versions, "config": config, **farcall})
        try:
            answer = _run(session, job, _START_SECONDS)
        except BatchLost as error:
            if session.ever_replied:
                raise wire.Unusable(f"farcall did not start there; see the node's log ({error})") from None
            answer = None
        except BackendError as error:
            raise wire.Unusable(str(error), mistake=True) from None
        if answer is None and not job.sent_at:
            raise wire.Unusable("all of its CPUs are taken by other jobs of this client's address")
        if answer is None:
            raise wire.Unusable(
                f"it took a job, but no reply came. It must be able to connect to {computation.local_host} "
                f"on port {port}: is a firewall or NAT in the way?"
            )
        session.totals = {"CPU": session.cpus, "memory": answer["memory"]}
        session.ends_at = time.monotonic() + answer["seconds_left"]

    def _watch(self, session: Session) -> None:
        """Check the node every second, and end the session if the node has stopped, restarted or fallen silent."""
        unanswered = unpulsed = 0.0
        hang_ups, last_round = 0, time.monotonic()
        while not self._closing.wait(_ROUND_SECONDS) and not session.end:
            failure: OSError | None = None
            try:
                session.reconcile()
            except OSError as error:
                failure = error
            # Capped, since time in which the client itself stood still says nothing about the node.
            elapsed = min(time.monotonic() - last_round, wire.TIMEOUT + _ROUND_SECONDS)
            last_round = time.monotonic()
            unanswered = unanswered + elapsed if failure else 0
            unpulsed = 0 if session.pulsed else unpulsed + elapsed
            hang_ups = hang_ups + 1 if isinstance(failure, ConnectionError) else 0
            session.pulsed, session.is_unresponsive = False, failure is not None
            if session.leaving_at:
                if all(job.over for job in session.jobs()) or last_round > session.leaving_at + _LEAVING_SECONDS:
                    session.finish("it was shut down")
            elif hang_ups > 1:
                session.finish(f"it has stopped or was restarted ({failure})")
            elif max(unanswered, unpulsed) > PATIENCE_SECONDS:
                session.finish(f"it has been silent for {PATIENCE_SECONDS:.0f} s", blameless=True)
            elif not failure:
                self._changed()
                # The keeper may have gone with the computation, and a job is the way to find out.
                due = unpulsed > 2 * _ROUND_SECONDS or last_round > session.last_job_at + _IDLE_SECONDS
                if (due or session.released) and len(session.jobs()) < session.cpus:
                    session.add(Job({"kind": "tidy"}))

    def _stop(self, session: Session) -> None:
        """Let the children close their `per_worker` objects before the node removes their folder."""
        for job in session.jobs():
            session.cancel(job)
        with contextlib.suppress(BackendError):
            if _run(session, Job({"kind": "stop"}), _STOP_SECONDS):
                deadline = time.monotonic() + 2
                while session.jobs() and time.monotonic() < deadline:
                    time.sleep(0.005)


def _run(session: Session, job: Job, seconds: float) -> Any:
    """Run a job, and return the keeper's answer, or None if none came in time."""
    deadline = time.monotonic() + seconds
    if session.add(job):
        while time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                return job.future.result(_ROUND_SECONDS)
            try:
                session.reconcile()
            except OSError:
                break
    return None
