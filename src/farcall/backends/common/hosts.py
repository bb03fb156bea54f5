"""The worker's side for engines whose worker processes live long: one `Host` for each run in each process.

Such an engine calls a plain function for each batch, and has no place for a run's children and files. This module keeps
them between calls, and removes them when the run ends or its client is gone.

A node keeps a run's files in `<FARCALL_SCRATCH or tmp>/farcall-<run>/`, with a folder for each process. The processes
of one node signal to each other with marker files there, so one task can cancel or close for all.
"""

import collections
import contextlib
import glob
import math
import os
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import TypeVar

from ...system.files import read_parts
from ...system.private import is_private_folder, make_private_folder
from ...worker.supervisor.host import Host
from .small_blobs import split_payload

# The engine holds every blob, so a file here is only a cache.
CACHE_SECONDS = 5.0
# With no batch for this long, the client may be dead. If it is not, its next batch gets a new host.
IDLE_SECONDS = 600.0

_TICK_SECONDS = 0.1
_TIDY_SECONDS = 1.0
_MARKER_SECONDS = 60.0
_CLOSED, _CANCEL, _LOCK = "closed", "cancel-", ".lock"

T = TypeVar("T")
Parts = Iterable[bytes | memoryview]

_lock = threading.Lock()
_hosts: dict[str, "_RunHost"] = {}
_closed_runs: collections.deque[str] = collections.deque(maxlen=256)
_cancelled: collections.deque[tuple[str, str]] = collections.deque(maxlen=256)
# Run, or None for all -> when its worker ends, by `time.monotonic`, and how long that lives in all.
_ends: dict[str | None, tuple[float, float]] = {None: (math.inf, math.inf)}


class BlobsMissing(Exception):
    """The engine has lost the blobs that are named in this exception's arguments."""


def run_batch(
    run: str,
    attempt: str,
    payload: bytes,
    blobs: Mapping[str, Callable[[], Parts | str]],
    keep: Callable[[str, Iterator[bytes]], T],
    *,
    env: Mapping[str, str] | None = None,
    report: Callable[[bytes], object] | None = None,
    name: str = "",
    wanted: Container[str] = (),
    devices_are_lent: bool = False,
    slots: int = 1,
) -> tuple[bytes, dict[str, T]]:
    """Run a batch. Return the reply, and what `keep(name, parts)` gave for each blob that the batch made.

    Each value of `blobs` gives that blob's parts, or a file that holds it. It is called only if it is not cached.
    Blobs in `wanted` stay cached however long they go unused; the caller may change it at any time.
    If the engine may give the devices in `env` to others after the batch, their child ends unless another soon follows.
    """
    payload, small = split_payload(payload)
    needed = frozenset([*blobs, *small])
    with _lock:
        if run in _closed_runs:
            raise RuntimeError("the executor of this batch is closed")
        if run not in _hosts:
            _hosts[run] = _RunHost(run, name)
        kept = _hosts[run]
        kept.wanted, kept.host.slots = wanted, slots
        if devices_are_lent and env and env not in kept.lent:
            kept.lent.append(env)
        if (run, attempt) in _cancelled:
            kept.host.cancel(attempt)
        kept.running[attempt] = time.time(), needed
    host = kept.host
    made: list[str] = []
    try:
        for blob, content in small.items():
            host.store(blob, [content])
        for blob, source in blobs.items():
            if not os.path.exists(host.path(blob)):
                kept.bring(blob, source)
        data, made = host.run(attempt, payload, env=env, report=report)
        return data, {blob: keep(blob, read_parts(host.path(blob))) for blob in made}
    finally:
        with _lock:
            del kept.running[attempt]
            kept.active_at = time.monotonic()
            kept.used_at.update(dict.fromkeys([*needed, *made], kept.active_at))


def limit_time(seconds_left: float, lifetime: float = math.inf, run: str | None = None) -> None:
    """Call `Host.limit_time` for the present and future hosts of this process, or of one run.

    A later call replaces it.
    """
    with _lock:
        _ends[run] = time.monotonic() + seconds_left, lifetime
        for kept in _hosts.values():
            kept.limit_time()


def cancel(run: str, attempt: str) -> None:
    """Stop a batch, whichever process of this node runs it."""
    with _lock:
        _cancelled.append((run, attempt))
    if kept := _hosts.get(run):
        kept.host.cancel(attempt)
        if attempt in kept.running:
            return
    _mark(run, _CANCEL + attempt)


def close(run: str, seconds: float = 25) -> None:
    """Close the run's hosts in every process of this node, wait for them, and remove the run's folder."""
    with _lock:
        _closed_runs.append(run)
        _ends.pop(run, None)
        kept = _hosts.get(run)
    folder = _run_folder(run)
    _mark(run, _CLOSED)
    if kept:
        kept.wake.set()
    deadline = time.monotonic() + seconds
    if is_private_folder(folder):
        while _sweep(folder) and time.monotonic() < deadline:
            time.sleep(0.01)
        _remove_if_unused(folder)
    sweep_node()


class _RunHost:
    """A `Host`, its cached blobs, and the thread that closes it when its run ends or its client is gone."""

    def __init__(self, run: str, name: str) -> None:
        self._run, self._run_folder = run, _run_folder(run)
        folder, self._claim = _claim_folder(self._run_folder)
        self.host = Host(folder, name)
        self.limit_time()
        # Attempt -> when it started, and the blobs that it reads.
        self.running: dict[str, tuple[float, frozenset[str]]] = {}
        # By blob: a lock for its transfer, and when a batch last used it.
        self.writing: dict[str, threading.Lock] = {}
        self.used_at: dict[str, float] = {}
        self.wanted: Container[str] = ()
        # The environments that name devices which the engine may give to others between batches.
        self.lent: list[Mapping[str, str]] = []
        self.active_at = time.monotonic()
        self.wake = threading.Event()
        threading.Thread(target=self._reap, name="farcall-reaper", daemon=True).start()

    def bring(self, blob: str, source: Callable[[], Parts | str]) -> None:
        """Put a blob in the folder. Batches that need it at the same time wait for one transfer."""
        with self.writing.setdefault(blob, threading.Lock()):
            if os.path.exists(self.host.path(blob)):
                return
            if isinstance(found := source(), str):
                os.symlink(found, self.host.path(blob))
            else:
                self.host.store(blob, found)

    def limit_time(self) -> None:
        """Give the host the earlier of the process's end and the run's."""
        ends_at, lifetime = min(_ends[None], _ends.get(self._run, _ends[None]))
        self.host.limit_time(ends_at - time.monotonic(), lifetime)

    def _reap(self) -> None:
        """Watch until the run is over here, and then close the host and remove its files."""
        try:
            sweep_node()
            self._watch()
        finally:
            with _lock:
                if _hosts.get(self._run) is self:
                    del _hosts[self._run]
            self.host.close()
            os.close(self._claim)
            shutil.rmtree(self.host.folder, ignore_errors=True)
            _sweep(self._run_folder)
            _remove_if_unused(self._run_folder)

    def _watch(self) -> None:
        """Act on the markers that other processes leave, and evict blobs.

        Return once the run is closed, or long idle.
        """
        tidied_at = time.monotonic()
        while not self.wake.wait(_TICK_SECONDS):
            names = _listing(self._run_folder)
            if _CLOSED in names:
                _closed_runs.append(self._run)
                return
            for attempt in list(self.running):
                if _CANCEL + attempt in names:
                    self.host.cancel(attempt)
            if self.lent:
                self.host.retire_idle(self.lent, _TICK_SECONDS)
            now = time.monotonic()
            with _lock:
                gone = os.path.basename(self.host.folder) not in names
                if not self.running and (gone or now > self.active_at + IDLE_SECONDS):
                    del _hosts[self._run]
                    return
            if now > tidied_at + _TIDY_SECONDS:
                tidied_at = now
                self._evict()
                _sweep(self._run_folder)

    def _evict(self) -> None:
        """Remove the blobs that no batch has used for a while."""
        for blob in _listing(self.host.folder):
            with _lock, contextlib.suppress(OSError):
                if blob != _LOCK and self._unused(blob):
                    self.used_at.pop(blob, None)
                    self.writing.pop(blob, None)
                    os.unlink(self.host.path(blob))

    def _unused(self, blob: str) -> bool:
        if blob in self.wanted or any(blob in needed for _, needed in self.running.values()):
            return False
        if blob in self.used_at:
            return time.monotonic() > self.used_at[blob] + CACHE_SECONDS
        # Either a running batch is writing it, or one that crashed left it.
        oldest = min((started for started, _ in self.running.values()), default=time.time())
        return os.path.getmtime(self.host.path(blob)) < oldest - _MARKER_SECONDS or not self.running


def _scratch() -> str:
    return os.path.abspath(os.path.expanduser(os.environ.get("FARCALL_SCRATCH", "")) or tempfile.gettempdir())


def _run_folder(run: str) -> str:
    return os.path.join(_scratch(), f"farcall-{run}")


def _node_prefix() -> str:
    # The scratch folder may be shared between nodes, and locks may not be.
    return f"worker@{socket.gethostname()}@"


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _mark(run: str, marker: str) -> None:
    """Leave a marker file for the run's other processes on this node."""
    # Without the folder, no process here has anything of the run.
    if is_private_folder(folder := _run_folder(run)):
        with contextlib.suppress(OSError):
            open(os.path.join(folder, marker), "wb").close()


def _claim_folder(run_folder: str) -> tuple[str, int]:
    """Make this process's folder. It holds a lock there for as long as it lives."""
    import fcntl  # The client imports this module too, and need not be POSIX.

    name = f"{_node_prefix()}{os.getpid()}-{os.urandom(4).hex()}"
    draft, folder = os.path.join(run_folder, f".{name}"), os.path.join(run_folder, name)
    os.makedirs(os.path.dirname(run_folder), exist_ok=True)
    while not os.path.isdir(draft):
        with contextlib.suppress(FileNotFoundError):  # Another process removed the empty folder just now.
            make_private_folder(run_folder)
            os.mkdir(draft, 0o700)
    claim = os.open(os.path.join(draft, _LOCK), os.O_RDWR | os.O_CREAT, 0o600)
    with contextlib.suppress(OSError):  # On a filesystem without locks, no folder counts as abandoned.
        fcntl.flock(claim, fcntl.LOCK_EX)
    os.rename(draft, folder)
    return folder, claim


def _remove_if_abandoned(folder: str) -> bool:
    """Remove a process's folder if nobody holds its lock. Return whether it is gone."""
    import fcntl

    try:
        with open(os.path.join(folder, _LOCK), "r+b") as claim:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        pass  # Its removal has begun.
    except OSError:
        return False
    shutil.rmtree(folder, ignore_errors=True)
    return True


def _sweep(run_folder: str) -> bool:
    """Remove old markers and the folders of killed processes. Return whether a live one is left."""
    alive = False
    for name in _listing(run_folder):
        path = os.path.join(run_folder, name)
        if name.startswith(_node_prefix()):
            alive |= not _remove_if_abandoned(path)
        elif name.startswith(_CANCEL):
            with contextlib.suppress(OSError):
                if os.path.getmtime(path) < time.time() - _MARKER_SECONDS:
                    os.unlink(path)
    return alive


def sweep_node() -> None:
    """Remove what killed processes left of any run."""
    for folder in glob.glob(os.path.join(glob.escape(_scratch()), "farcall-*", _node_prefix() + "*")):
        if is_private_folder(os.path.dirname(folder)) and _remove_if_abandoned(folder):
            _remove_if_unused(os.path.dirname(folder))


def _remove_if_unused(run_folder: str) -> None:
    """Remove a run's folder if only markers are left in it."""
    names = _listing(run_folder)
    if all(name == _CLOSED or name.startswith(_CANCEL) for name in names):
        with contextlib.suppress(OSError):
            for name in names:
                os.unlink(os.path.join(run_folder, name))
            os.rmdir(run_folder)
