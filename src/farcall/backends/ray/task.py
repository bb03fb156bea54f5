"""The body of each Ray task: it runs a batch on this worker's host, with its blobs in the object store."""

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ray

from ...protocol.batches import encode
from ...shipping import bootstrap
from ..common import hosts
from .internals import drain_deadline, post_report

# Reports wait for the client in Ray's key-value store, under "RUN/ATTEMPT/NUMBER". A batch that lasts also says
# where it runs, again and again, under "RUN/ATTEMPT/node".
NODE = "node"
ANNOUNCE_SECONDS, PULSE_SECONDS = 0.5, 5.0
PART_SECONDS = 120
_SURVEY_SECONDS = 5
# Ray names a task's devices in these.
_DEVICE_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ONEAPI_DEVICE_SELECTOR",
    "NEURON_RT_VISIBLE_CORES",
    "TPU_VISIBLE_CHIPS",
    "HABANA_VISIBLE_MODULES",
    "ASCEND_RT_VISIBLE_DEVICES",
)

# Ray lends a task's CPUs to another while the main thread waits for an object, so this thread waits instead.
_getter = concurrent.futures.ThreadPoolExecutor(1, "farcall-objects")
_concurrent = concurrent.futures.ThreadPoolExecutor(sys.maxsize, "farcall-concurrent")


def worker_name(hostname: str, node: str) -> str:
    return f"{hostname} ({node[:8]})"


def run_batch(batch: bytes, blobs: Mapping[str, Sequence[Any]] | None = None) -> Any:
    """Run a batch, and return what `_run_batch` does.

    Ray moves bytes much sooner than any other value, so all that holds no object reference travels as a pickle.
    """
    run, attempt, payload, announces_at_once = pickle.loads(batch)
    if announces_at_once:
        post_report(f"{run}/{attempt}/{NODE}", _node().encode())
    _allow_interrupts()
    unannounced = _announcer()
    try:
        unannounced[:] = [f"{run}/{attempt}/{NODE}"]
        outcome = _run_batch(run, attempt, payload, blobs or {})
    finally:
        unannounced.clear()
    return outcome if outcome[2] else encode(outcome)


async def run_beside_others(slots: int, batch: bytes, blobs: Mapping[str, Sequence[Any]]) -> Any:
    """Run a batch that takes no slot. This is the method of the actor on a node with so many `slots`."""
    run, attempt, payload, _ = pickle.loads(batch)
    try:
        return await asyncio.wrap_future(_concurrent.submit(_run_batch, run, attempt, payload, blobs, slots))
    except asyncio.CancelledError:
        hosts.cancel(run, attempt)
        raise


def _run_batch(
    run: str, attempt: str, payload: bytes, blobs: Mapping[str, Sequence[Any]], slots: int = 1
) -> tuple[str, bytes | None, Any]:
    """Return the node, the reply and the parts of each new blob; or the node, None and the missing blobs."""
    _sweep_at_death()
    numbers = itertools.count()
    devices = {name: os.environ[name] for name in _DEVICE_VARIABLES if name in os.environ}
    try:
        data, made = hosts.run_batch(
            run,
            attempt,
            payload,
            {name: functools.partial(_source, name, references) for name, references in blobs.items()},
            lambda _, parts: [ray.put(part) for part in parts],
            env=devices,
            devices_are_lent=any(devices.values()) and any(ray.get_runtime_context().get_accelerator_ids().values()),
            name=worker_name(socket.gethostname(), _node()),
            report=lambda data: post_report(f"{run}/{attempt}/{next(numbers):09}", data),
            slots=slots,
        )
    except hosts.BlobsMissing as missing:
        return _node(), None, sorted({*missing.args, *_getter.submit(_lost, blobs).result()})
    return _node(), data, made


@functools.cache
def _announcer() -> list[str]:
    """Start this process's announcing thread, and return the list that it looks at.

    A key that stays in the list for a while is posted with this node's id, as a sign of life. A quick batch costs no
    post.
    """
    keys: list[str] = []
    node = _node()

    def announce() -> None:
        posted, posted_at = list[str](), 0.0
        while True:
            before = list(keys)
            time.sleep(ANNOUNCE_SECONDS)
            if before and before == keys and (before != posted or time.monotonic() > posted_at + PULSE_SECONDS):
                post_report(before[0], node.encode())
                posted, posted_at = before, time.monotonic()
                if deadline := drain_deadline(node):
                    hosts.limit_time(deadline - time.time())

    threading.Thread(target=announce, name="farcall-announcer", daemon=True).start()
    return keys


@functools.cache
def _allow_interrupts() -> None:
    """Handle SIGINT, by which Ray cancels a task. It is ignored on a node that a script started in the background."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def _sweep_at_death() -> None:
    """Start a detached shell that cleans up after this process.

    Ray kills a dead client's workers, and their children.
    """
    ended, _held_for_life = os.pipe()
    sweep = [sys.executable, "-I", "-S", "-B", bootstrap.__file__, "backends.common.hosts", "sweep_node"]
    with contextlib.suppress(OSError):
        subprocess.run(
            ["/bin/sh", "-c", 'exec 3<&0; (read line <&3; exec "$@") &', "farcall-sweeper", *sweep],
            stdin=ended,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
    os.close(ended)


@functools.cache
def _node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def _source(name: str, references: Sequence[Any]) -> "Iterator[bytes] | str":
    """Return a blob's parts; or its path, if the client is on this machine."""
    if not isinstance(references[0], str):
        return _parts(name, references)
    if not os.access(references[0], os.R_OK):
        raise hosts.BlobsMissing(name)
    return references[0]


def _parts(name: str, references: Sequence[Any]) -> Iterator[bytes]:
    for reference in references:
        try:
            yield _getter.submit(ray.get, reference, timeout=PART_SECONDS).result()
        except (ray.exceptions.ObjectLostError, ray.exceptions.GetTimeoutError) as error:
            raise hosts.BlobsMissing(name) from error


def _lost(blobs: Mapping[str, Sequence[Any]]) -> list[str]:
    """Return the blobs that Ray has lost. They go together, with their worker, and naming all saves a failed batch for
    each.
    """
    lost = []
    deadline = time.monotonic() + _SURVEY_SECONDS
    for name, references in blobs.items():
        try:
            if not isinstance(references[0], str):
                ray.get(references[-1], timeout=max(0, deadline - time.monotonic()))
        except ray.exceptions.ObjectLostError:
            lost.append(name)
        except ray.exceptions.GetTimeoutError:
            pass
    return lost
