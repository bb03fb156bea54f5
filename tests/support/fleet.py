"""A back end of several named workers, with real hosts. It cannot steer: a batch goes to the first that is free."""

import contextlib
import math
import threading
import time
from concurrent.futures import Future, InvalidStateError

from farcall.api import run
from farcall.backends import Host, Reply, Worker

from .remote import Remote


def use(monkeypatch, names, *, lifetime=math.inf, slots=1, totals=None):
    """Every executor now opens a fleet. Returns a list that gets each. Tasks find their worker's name in WORKER."""
    opened = []

    def open_fleet(settings):
        opened.append(Fleet(settings, names, lifetime, slots, totals or {"CPU": slots}))
        return opened[-1]

    monkeypatch.setattr(run, "open_backend", open_fleet)
    return opened


class Fleet(Remote):
    """A worker that has reached its `lifetime` is replaced by one of the same name."""

    def __init__(self, settings, names, lifetime, slots, totals):
        super().__init__(settings)
        self.lifetime, self.slots, self.totals = lifetime, slots, totals
        self.hosts, self.ends, self.free = {}, dict.fromkeys(names, 0), {name: dict(totals) for name in names}
        self.changed, self.running, self.batches, self.cancelled = threading.Condition(), {}, [], set()

    def workers(self):
        return [Worker(name, self.slots, self.totals) for name in self.free]

    def submit(self, batch):
        self.batches.append(batch)
        threading.Thread(target=self._serve, args=(batch, future := Future()), daemon=True).start()
        return future

    def lose_all(self, error):
        for attempt, (name, future) in list(self.running.items()):
            if name == error.worker:
                future.set_exception(error)
                self.cancel(attempt)

    def cancel(self, attempt):
        self.cancelled.add(attempt)
        for host in list(self.hosts.values()):
            host.cancel(attempt)

    def close(self):
        for host in self.hosts.values():
            host.close()

    def _serve(self, batch, future):
        def first_free():
            fits = (name for name, free in self.free.items() if all(free[k] >= n for k, n in batch.resources.items()))
            return next(fits, None)

        with self.changed:
            name = self.changed.wait_for(first_free)
            self._book(name, batch, -1)
            host, self.running[batch.attempt] = self._host(name), (name, future)
        if batch.attempt in self.cancelled:
            host.cancel(batch.attempt)
        data, made = host.run(batch.attempt, batch.payload, env={"WORKER": name}, report=batch.report)
        with self.changed:
            del self.running[batch.attempt]
            self._book(name, batch, +1)
            self.changed.notify_all()
        with contextlib.suppress(InvalidStateError):
            future.set_result(Reply(data, {blob: blob for blob in made}))

    def _book(self, name, batch, sign):
        for resource, amount in batch.resources.items():
            self.free[name][resource] += sign * amount

    def _host(self, name):
        if time.monotonic() > self.ends[name]:
            if name in self.hosts:
                self.hosts[name].close()
            self.hosts[name], self.ends[name] = Host(self.folder, name), time.monotonic() + self.lifetime
            self.hosts[name].limit_time(self.lifetime, self.lifetime)
        return self.hosts[name]
