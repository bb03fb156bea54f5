"""One job: it runs its batch from the spool, and leaves the reply there.

For a while it then takes waiting batches with the same request, because its child is warm. Their own jobs find
them claimed, and end at once.
"""

import contextlib
import itertools
import os
import pickle
import sys
import threading
import time

from ....protocol.batches import encode
from ....system.files import publish, remove
from ....worker.supervisor.host import Host

# The exit status of a job whose worker cannot serve this run. Its stderr says why, after the mark.
UNFIT, UNFIT_MARK = 78, "farcall: "
CLOSED = "closed"
_CANCEL_SECONDS = 0.2
_LINGER_SECONDS = 0.5
# A job takes more batches for long enough to repay its first, but it must let other jobs have their turn.
_SHORTEST_STAY, _LONGEST_STAY, _STAY_PER_FIRST = 10, 600, 20
_MOST_BATCHES = 200


def shows(*paths: str, within: float) -> bool:
    """Wait for any of these files."""
    deadline, pause = time.monotonic() + within, 0.005
    while not any(map(os.path.exists, paths)):
        if time.monotonic() > deadline:
            return False
        try:
            for path in paths:
                # Opening its folder makes a network filesystem drop what it has cached of it.
                os.scandir(os.path.dirname(path)).close()
        except FileNotFoundError:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.5)
    return True


def main(folder: str, own: str, file_wait: float) -> None:
    began = time.monotonic()
    if not shows(f"{folder}/orders/{own}", f"{folder}/claims/{own}", within=file_wait):
        sys.exit(f"{folder}/orders/{own} did not show within {file_wait:g} s")
    try:
        if not _claim(folder, own):
            return
    except OSError as error:
        print(f"{UNFIT_MARK}the worker {os.uname()[1]} cannot write to {folder}: {error}", file=sys.stderr)
        sys.exit(UNFIT)
    _keep_bytecode(f"{folder}/runtime")
    host = Host(f"{folder}/blobs")
    try:
        _run(host, folder, own, own, file_wait)
        stay = min(max(_SHORTEST_STAY, _STAY_PER_FIRST * (time.monotonic() - began)), _LONGEST_STAY)
        for _ in range(_MOST_BATCHES):
            if time.monotonic() > began + stay or not (key := _claim_another(folder, own.partition("-")[2])):
                break
            _run(host, folder, key, own, file_wait)
    finally:
        host.close()


def _claim(folder: str, key: str) -> bool:
    try:
        open(f"{folder}/claims/{key}", "xb").close()
        os.rename(f"{folder}/orders/{key}", f"{folder}/running/{key}")
    except (FileExistsError, FileNotFoundError):
        return False
    return True


def _claim_another(folder: str, request: str) -> str | None:
    deadline, pause = time.monotonic() + _LINGER_SECONDS, 0.002
    with contextlib.suppress(OSError):
        while time.monotonic() < deadline and CLOSED not in (keys := os.listdir(f"{folder}/orders")):
            for key in sorted(keys):
                if key.partition("-")[2] == request and _claim(folder, key):
                    return key
            time.sleep(pause)
            pause = min(1.3 * pause, 0.03)
    return None


def _run(host: Host, folder: str, key: str, runner: str, file_wait: float) -> None:
    order, answer = f"{folder}/running/{key}", f"{folder}/replies/{key}"
    try:
        with open(order, "rb") as file:
            payload, blobs = pickle.load(file)
    except FileNotFoundError:
        return
    publish(f"{answer}.started", [runner.encode()])
    deadline = time.monotonic() + file_wait
    if missing := [name for name in blobs if not shows(host.path(name), within=deadline - time.monotonic())]:
        publish(f"{answer}.reply", [encode((None, missing))])
        return
    numbers, ended = itertools.count(), threading.Event()

    def report(data: bytes) -> None:
        with contextlib.suppress(OSError):
            publish(f"{answer}.{next(numbers):09}.report", [data])

    def watch() -> None:
        began = time.monotonic()
        while not ended.wait(min(_CANCEL_SECONDS + (time.monotonic() - began) / 100, 2)):
            if not _stands(order):
                host.cancel(key)

    threading.Thread(target=watch, daemon=True).start()
    data, made = host.run(key, payload, report=report)
    ended.set()
    if _stands(order):
        publish(f"{answer}.reply", [encode((data, made))])
    else:
        for name in made:
            remove(host.path(name))


def _keep_bytecode(runtime: str) -> None:
    """Every batch starts two interpreters, which must not each compile the runtime again."""
    if sys.dont_write_bytecode and not os.path.exists(f"{runtime}/farcall/__pycache__"):
        import compileall

        compileall.compile_dir(runtime, quiet=2)


def _stands(order: str) -> bool:
    try:
        open(order, "rb").close()  # Unlike a stat, never answered from a cache.
    except OSError:
        return False
    return True
