"""Tasks and signals for tests of broken, frozen and departing nodes. The tasks travel by value."""

import contextlib
import os
import signal
import time

import farcall

from .processes import wait_until

BROKEN = {"NODE_HEALTH": "bad"}


def crashes_on_a_broken_node(folder):
    """Leaves a file for each crash."""

    def task(number):
        if os.environ.get("NODE_HEALTH") == "bad":
            open(f"{folder}/crash-{os.getpid()}", "w").close()
            os._exit(70)
        time.sleep(0.1)
        return number

    return task


class Counter:
    """A task that counts until `finish`, with a safe point and a line in a file for each step."""

    def __init__(self, folder, ballast=0):
        self._log, self._done = log, done = folder / "steps", folder / "done"
        log.touch()

        def task():
            step, data = farcall.restore(default=None) or (0, os.urandom(ballast))
            while not done.exists():
                step += 1
                with open(log, "a") as file:
                    file.write(f"{step} {os.getpid()}\n")
                farcall.checkpoint((step, data))
                time.sleep(0.05)
            return step, len(data)

        self.task = task

    def steps(self):
        """(step, process id) for each so far."""
        return [tuple(map(int, line.split())) for line in self._log.read_text().split("\n")[:-1]]

    def process(self, number, steps=5):
        """The id of the `number`th process that counts, once it has taken some steps."""

        def found():
            pids = [pid for _, pid in self.steps()]
            return [pid for pid in dict.fromkeys(pids) if pids.count(pid) >= steps][number - 1 :]

        return wait_until(found, 60)[0]

    def finish(self, future):
        """Return how many steps were taken twice."""
        self._done.touch()
        last, _ = future.result(60)
        assert {step for step, _ in self.steps()} >= set(range(1, last + 1))
        return len(self.steps()) - last


@contextlib.contextmanager
def frozen(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def losses(monkeypatch, backend):
    """A list that gains the error of each batch that this class of back end loses."""
    found, submit = [], backend.submit

    def watched(*args):
        reply = submit(*args)
        reply.add_done_callback(lambda _: reply.exception() and found.append(reply.exception()))
        return reply

    monkeypatch.setattr(backend, "submit", watched)
    return found
