"""A seeded world for the real driver, journal, supervisor and runner: it stands in for threads, time and processes."""

import collections
import os
import shutil
import types
from concurrent.futures import Future

from farcall.api import run
from farcall.backends import Backend, BatchLost, Disconnected, Host, Reply, Worker
from farcall.driver import building
from farcall.protocol.batches import Fault, decode_news, encode_news
from farcall.protocol.pipes import ROW, STATUS_SIZE
from farcall.protocol.requests import Request
from farcall.worker.child import runner
from farcall.worker.supervisor import host


class World:
    """`mishaps` is the chance of each kind, for each batch."""

    def __init__(self, random, monkeypatch, mishaps):
        self.random, self.mishaps, self.now = random, mishaps, 0.0
        self.pools, self.child, self.engine = [], None, None
        monkeypatch.setattr(run, "open_backend", lambda settings: UnreliableEngine(self, settings))
        monkeypatch.setattr(host, "Process", lambda folder, env: InlineChild(self, folder, env))
        monkeypatch.setattr(runner, "time", types.SimpleNamespace(perf_counter=self.clock, monotonic=self.clock))
        monkeypatch.setattr(building, "_INLINE_RESULT", 300)

    def clock(self):
        return self.now

    def threads(self, *args, **options):
        self.pools.append(SteppedThreads(self.random, *args, **options))
        return self.pools[-1]

    def happens(self, times=1):
        return self.random.random() < self.mishaps * times

    def step(self):
        """Let one thread, or the engine, do one thing."""
        self.now += self.random.random() / 20
        if actors := [actor for actor in (*self.pools, self.engine) if not actor.idle]:
            self.random.choice(actors).step()

    def kill_client(self):
        for pool in self.pools:
            pool.actions.clear()
        self.pools = []


class SteppedThreads:
    def __init__(self, random, name, most=1, on_error=None, on_idle=None):
        self.random, self.most, self.actions = random, most, collections.deque()
        self.run = self.actions.append

    @property
    def idle(self):
        return not self.actions

    def step(self):
        at = self.random.randrange(min(self.most, len(self.actions)))
        action = self.actions[at]
        del self.actions[at]
        action()

    def wait_until_idle(self, seconds=None):
        while self.actions:
            self.step()

    def is_current(self):
        return False

    def end(self):
        pass


class InlineChild:
    """The real `Runner`, in this process. A task can have it `crash`, or be `slow` enough for an early report."""

    pid, row = os.getpid(), 0

    def __init__(self, world, folder, env):
        self.world, self.env, self.kind, self.progress = world, env, None, [0] * (STATUS_SIZE // 8)
        self.peak, self.was_terminated, self.sample_stack = 0, False, lambda now: ""
        self.idle_since = 0.0
        self.runner = runner.Runner(folder, self.progress, None)

    def run(self, request, timeout, output, tick):
        self.world.child, self.tick, self.crashed_at = self, tick, None
        outcome = decode_news(encode_news(self.runner.run(Request.decode(request))))
        return outcome if self.crashed_at is None else Fault("crash", int(self.crashed_at), "it crashed")

    def crash(self):
        self.runner._current.halt()
        self.crashed_at = self.progress[ROW]

    def slow(self):
        self.runner._current.halt()
        self.tick(self.runner._current.early(1.0))

    def called_at(self, has_ended):
        return 0

    def alive(self):
        return True

    def close(self, output=None):
        pass

    cancel = ask_to_stop = close


class UnreliableEngine(Backend):
    """It runs batches in any order, and loses batches, blobs and the connection. News comes late, twice or never."""

    def __init__(self, world, settings):
        self.world, self.random, world.engine = world, world.random, self
        self.puts_in_parallel = self.submits_at_once = self.random.random() < 0.5
        self.folder = settings.folder / "far"
        self.folder.mkdir()
        self.host, self.stored, self.pending, self.connected = Host(self.folder), set(), [], True

    @property
    def idle(self):
        return not self.pending

    def step(self):
        self.pending.pop(self.random.randrange(len(self.pending)))()

    def require(self, names):
        if self.world.happens(0.1):
            self.connected = False
            self.stored.clear()
        if not self.connected:
            raise Disconnected("cut off")
        if names and self.world.happens():
            self.stored.discard(self.random.choice(list(names)))
        if missing := [name for name in names if name not in self.stored]:
            raise BatchLost("dropped", missing)

    def workers(self):
        if not self.connected:
            raise Disconnected("cut off")
        return [Worker("far", self.random.randint(1, 3), {"CPU": 4})]

    def put(self, name, path):
        self.require([])
        self.host.store(name, [path.read_bytes()])
        self.stored.add(name)
        return name

    def fetch(self, reference, path):
        self.require([reference])
        shutil.copy(self.folder / reference, path)

    def release(self, reference):
        self.stored.discard(reference)

    def submit(self, batch):
        future = Future()

        def report(data):
            self.pending += [lambda: batch.report(data)] * self.random.randrange(3)

        def start():
            try:
                self.require(batch.blobs)
                data, made = self.host.run(batch.attempt, batch.payload, report=report)
                if self.world.happens():
                    raise BatchLost("its worker died")
            except (BatchLost, Disconnected) as error:
                self.pending.append(lambda error=error: future.set_exception(error))
            else:
                self.stored.update(made)
                self.pending.append(lambda: future.set_result(Reply(data, {name: name for name in made})))

        self.pending.append(start)
        return future

    def cancel(self, attempt):
        self.host.cancel(attempt)

    def reconnect(self):
        self.connected = True

    def close(self):
        self.host.close()
