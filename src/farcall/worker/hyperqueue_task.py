"""One HyperQueue task: run a batch from the run's shared folder, and leave the reply there.

runtime/   the worker's side of farcall
blobs/     the host's folder
orders/    ATTEMPT holds a batch. It is removed to cancel the batch, and ATTEMPT.cancelled says so.
replies/   ATTEMPT.started, ATTEMPT.NUMBER.report and ATTEMPT.reply
"""

import contextlib
import itertools
import os
import pickle
import sys
import threading
import time

from .host import Host
from .messages import encode

# The exit status of a task whose worker cannot serve this run. Its stderr says why, after the mark.
UNFIT, UNFIT_MARK = 78, "farcall: "
_CANCEL_SECONDS = 0.2


def publish(path: str, data: bytes) -> None:
    """Write a file so that nobody sees part of it."""
    draft = f"{path}.{os.urandom(6).hex()}.part"
    try:
        with open(draft, "wb") as file:
            file.write(data)
        os.replace(draft, path)
    except BaseException:
        remove(draft)
        raise


def remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def shows(*paths: str, within: float) -> bool:
    """Wait for any of these files, which are in one folder."""
    deadline, pause = time.monotonic() + within, 0.005
    while not any(map(os.path.exists, paths)):
        if time.monotonic() > deadline:
            return False
        try:
            # Opening the folder makes a network filesystem drop what it has cached of it.
            os.scandir(os.path.dirname(paths[0])).close()
        except FileNotFoundError:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.5)
    return True


def main(folder: str, attempt: str, file_wait: float) -> None:
    order, cancelled = f"{folder}/orders/{attempt}", f"{folder}/orders/{attempt}.cancelled"
    answer = f"{folder}/replies/{attempt}"
    if not shows(order, cancelled, within=file_wait):
        sys.exit(f"{order} did not show within {file_wait:g} s")
    try:
        with open(order, "rb") as file:
            payload, blobs = pickle.load(file)
    except FileNotFoundError:
        return
    try:
        publish(f"{answer}.started", b"")
    except OSError as error:
        print(f"{UNFIT_MARK}the worker {os.uname()[1]} cannot write to {folder}: {error}", file=sys.stderr)
        sys.exit(UNFIT)
    _keep_bytecode(f"{folder}/runtime")
    host = Host(f"{folder}/blobs")
    deadline = time.monotonic() + file_wait
    if missing := [name for name in blobs if not shows(host.path(name), within=deadline - time.monotonic())]:
        publish(f"{answer}.reply", encode((None, missing)))
        return
    threading.Thread(target=_watch, args=(order, host, attempt), daemon=True).start()
    numbers = itertools.count()

    def report(data: bytes) -> None:
        with contextlib.suppress(OSError):
            publish(f"{answer}.{next(numbers):09}.report", data)

    try:
        data, made = host.run(attempt, payload, report=report)
        if _stands(order):
            publish(f"{answer}.reply", encode((data, made)))
        else:
            for name in made:
                remove(host.path(name))
    finally:
        host.close()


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


def _watch(order: str, host: Host, attempt: str) -> None:
    started = time.monotonic()
    while _stands(order):
        time.sleep(min(_CANCEL_SECONDS + (time.monotonic() - started) / 100, 2))
    host.cancel(attempt)
