"""A back end with real workers and a store of its own, whose calls a test can slow down or break."""

import shutil
import threading
from concurrent.futures import Future

from farcall.api import run
from farcall.backends import Backend, Host, Reply, Worker


class Remote(Backend):
    puts_in_parallel = True

    def __init__(self, settings):
        self.folder, self.slots = settings.folder / "far", settings.workers or 1
        self.folder.mkdir()
        self.host, self.stored = Host(self.folder), set()

    def workers(self):
        return [Worker("far", self.slots, {"CPU": self.slots})]

    def put(self, name, path):
        self.host.store(name, [path.read_bytes()])
        self.stored.add(name)
        return name

    def fetch(self, reference, path):
        shutil.copy(self.folder / reference, path)

    def release(self, reference):
        self.stored.discard(reference)

    def submit(self, batch):
        future = Future()

        def serve():
            data, made = self.host.run(batch.attempt, batch.payload, report=batch.report)
            self.stored.update(made)
            future.set_result(Reply(data, {name: name for name in made}))

        threading.Thread(target=serve).start()
        return future

    def cancel(self, attempt):
        self.host.cancel(attempt)

    def reconnect(self):
        pass

    def close(self):
        self.host.close()


def use(monkeypatch, backend=Remote):
    """Every executor now opens `backend`."""
    monkeypatch.setattr(run, "open_backend", backend)


def hold_up(monkeypatch, owner, name, when=lambda *args: True):
    """Make a function wait. Gives an event that is set once it does, and one that lets it go on."""
    entered, go_on, original = threading.Event(), threading.Event(), getattr(owner, name)

    def held(*args, **options):
        if when(*args):
            entered.set()
            assert go_on.wait(60)
        return original(*args, **options)

    monkeypatch.setattr(owner, name, held)
    return entered, go_on
