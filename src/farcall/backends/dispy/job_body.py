"""The body of every dispy job: it hands one order to the node's keeper, and relays what comes back.

This file travels as source text, and dispynode runs it among its own globals, in a fork of itself. It must
compile on any Python that a node may have, so that a node with the wrong one can say so.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import signal
import socket
import stat
import subprocess
import sys
import time
import traceback
from typing import Any

# Relative to the computation's folder, because a socket's path is limited to about 100 bytes.
_KEEPER_SOCKET = "private/keeper"
_ENDING_SIGNALS = signal.SIGINT, signal.SIGTERM
# Longer than a network may fail before the client gives the node up.
_REPORTING_SECONDS = 30


def farcall_job(uid: int, order: dict[str, Any]) -> tuple[str, str] | None:
    """Pass an order to the keeper, and its answer to the client.

    The answer goes as a provisional result, because dispy acknowledges those. Only a failure is returned, as its kind
    and its text.
    """
    _wait_until_registered(uid)
    try:
        _let_go_of_node_sockets()
        if order["kind"] == "start":
            refusal = _mismatch(order)
            if refusal:
                return "mismatch", refusal
            _start_keeper(order.pop("bootstrap"), order.pop("archive"), order.pop("config"))
        with socket.socket(socket.AF_UNIX) as keeper:
            # SIGINT cancels a job, or says that the node is shutting down. The keeper finds out which.
            signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING_SIGNALS)
            for number in _ENDING_SIGNALS:
                signal.signal(number, lambda *_: _pass_on_interrupt(keeper))
            keeper.connect(_KEEPER_SOCKET)
            keeper.sendall(pickle.dumps({**order, "uid": uid}))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDING_SIGNALS)
            _relay(keeper)
            return None
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        return "keeper", f"farcall's process on the node has ended ({error})"
    finally:
        # An interrupt while the reply is being queued would leave the node's reply queue locked.
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def _relay(keeper: socket.socket) -> None:
    """Pass the keeper's reports to the client, and then the files that the batch made, and its answer."""
    send, send_file, most_bytes = (
        globals()[name] for name in ("dispy_provisional_result", "dispy_send_file", "MaxFileSize")
    )
    with keeper.makefile("rb") as stream:
        message = pickle.load(stream)
        delivered = True
        while "report" in message:
            # After one that is lost, each gets a single try: a client in a debugger must not stop the task.
            deadline = time.monotonic() + (_REPORTING_SECONDS if delivered else 0)
            while True:
                delivered = not send(message, timeout=max(2, deadline - time.monotonic()))
                if delivered or time.monotonic() > deadline:
                    break
                _pause(keeper)
            message = pickle.load(stream)
    for name in message.get("made", ()):
        path = os.path.join("private", "blobs", name)
        if most_bytes and os.path.getsize(path) > most_bytes:
            message = {"limit": f"a result of {os.path.getsize(path):,} bytes is over its --max_file_size"}
            break
        while send_file(path, timeout=30):
            _pause(keeper)
    while send(message, timeout=30):
        _pause(keeper)
    keeper.sendall(b"delivered")


def _pause(keeper: socket.socket) -> None:
    poll = select.poll()
    poll.register(keeper, select.POLLHUP)
    if poll.poll(500):
        raise EOFError("before the client took the result")


def _pass_on_interrupt(keeper: socket.socket) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with contextlib.suppress(OSError):
        keeper.sendall(b"!")


def _mismatch(order: dict[str, Any]) -> str:
    """Return how this node's versions differ from the client's, if they do."""
    python = "{}.{}".format(*sys.version_info)
    for name, here in ("Python", python), ("dispy", sys.modules["dispy"].__version__):
        wanted = order["versions"][name]
        if here != wanted:
            return f"it runs {name} {here} and the client {name} {wanted}. Use the same version on both"
    return ""


def _start_keeper(source: str, archive: bytes, config: dict[str, Any]) -> None:
    """Unpack the client's farcall in the computation's folder, and start the keeper from it."""
    # dispy opens the run's folder to a group, which only a node that runs jobs as another user (--suid) needs.
    if os.stat(os.curdir).st_uid == os.geteuid():
        os.chmod(os.curdir, 0o700)
    os.mkdir("private", 0o700)
    bootstrap: dict[str, Any] = {"__name__": "farcall_bootstrap"}
    exec(source, bootstrap)
    home = bootstrap["unpack"](archive, os.path.abspath("private/runtime"))
    with socket.socket(socket.AF_UNIX) as door:
        door.bind(_KEEPER_SOCKET)
        door.listen(1024)
        keeper = subprocess.Popen(
            [sys.executable, "-P", f"{home}/farcall/shipping/bootstrap.py", "backends.dispy.keeper", "main"],
            stdin=subprocess.PIPE,
            pass_fds=[door.fileno()],
            start_new_session=True,
        )
        assert keeper.stdin
        with keeper.stdin:
            pickle.dump({**config, "door": door.fileno(), "node": os.getppid(), "end": _service_end()}, keeper.stdin)


def _service_end() -> float | None:
    """Return the node's --service_end. The node hides itself from a job's globals, but this process is a fork of it."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return next(filter(None, (getattr(frame.f_locals.get("self"), "service_end", None) for frame in frames)), None)


def _let_go_of_node_sockets() -> None:
    """Close this fork's copies of the node's sockets. They would hold its port even after the node was killed."""
    with open(os.devnull) as null:
        for fd in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if fd > 2 and stat.S_ISSOCK(os.fstat(fd).st_mode):
                    os.dup2(null.fileno(), fd, inheritable=False)


def _wait_until_registered(uid: int) -> None:
    """Wait until the node has noted this job's start. A job that ends sooner kills the node's reply thread."""
    note = os.path.join(globals()["dispy_job_path"], os.pardir, os.pardir, f"job_{uid}.pkl")
    deadline = time.monotonic() + 5
    while not os.path.exists(os.path.normpath(note)) and time.monotonic() < deadline:
        time.sleep(0.001)
