"""Random programs on an engine that loses, repeats and reorders, with a client that is killed and resumes."""

import collections
import hashlib
import logging
import os
import sys
import types
from random import Random

import pytest

import farcall
from farcall.api.declaring import SubmitterConfig
from farcall.api.executor import Submitter
from farcall.api.run import ExecutorConfig, Run

from support.graphs import random_expression
from support.payload_names import sitecustomize
from support.world import World

RAISES, CRASHES, FLAKY = "raises", "crashes", "flaky"


def compute(key, inputs):
    """Some values are large enough to stay on the engine."""
    digest = hashlib.sha1(repr((key, inputs)).encode()).digest()
    return digest * 30 if digest[0] < 40 else int.from_bytes(digest[:4])


def make_task():
    def task(row, *inputs, number, extra=None):
        import sys

        return sys.modules["simulated"].call((number, row), [*inputs, extra])

    return task


class Program:
    """Declares the same random graph for each client. By (number, row), `inputs` has a key, a list of keys or None for
    each argument, and `needs` has all the keys that must succeed first."""

    def __init__(self, random, ex):
        self.random, self.ex, self.task = random, ex, make_task()
        self.handles, self.inputs, self.needs = [], {}, {}
        for number in range(random.randint(2, 10)):
            self.handles.append(self.submit(number) if random.random() < 0.55 else self.array(number))

    def options(self, after):
        return self.ex.options(retries=1, after=after, resources={"CPU": self.random.choice([1, 1, 1, 2])})

    def dependency(self, chance):
        """A future or a selection, and its key or keys."""
        if not self.handles or self.random.random() > chance:
            return None, None
        number = self.random.choice([len(self.handles) - 1, self.random.randrange(len(self.handles))])
        handle = self.handles[number]
        if not isinstance(handle, farcall.Array):
            return handle, (number, 0)
        rows = slice(self.random.randint(0, 5), self.random.randint(0, 40), self.random.choice([1, 1, 3, -1]))
        return handle[rows], [(number, row) for row in range(len(handle))[rows]]

    def link(self, size):
        """A selection that differs by row, and each row's key or keys."""
        arrays = [(number, handle) for number, handle in enumerate(self.handles) if isinstance(handle, farcall.Array)]
        if not arrays:
            return [None] * size, [None] * size
        number, array = self.random.choice(arrays)
        start, starts = random_expression(self.random, size)
        if len(array) and self.random.random() < 0.6:
            return array[start % len(array)], [(number, row % len(array)) for row in starts]
        (stop, stops), step = random_expression(self.random, size), self.random.choice([1, 1, 2])
        windows = (
            range(len(array))[max(0, low) : max(0, high) : step] for low, high in zip(starts, stops, strict=True)
        )
        return array[start:stop:step], [[(number, row) for row in window] for window in windows]

    def note(self, key, inputs, ordering):
        self.inputs[key] = inputs
        self.needs[key] = [k for keys in (*inputs, *ordering) if keys for k in (keys if type(keys) is list else [keys])]

    def submit(self, number):
        (argument, keys), (after, after_keys) = self.dependency(0.6), self.dependency(0.5)
        self.note((number, 0), [keys, None], [after_keys])
        return self.options([] if after is None else [after]).submit(self.task, 0, argument, number=number)

    def array(self, number):
        size = self.random.choice([0, 1, 3, 8, 20, 33])
        (link, linked), (extra, extra_keys) = self.link(size), self.dependency(0.25)
        own = [self.dependency(0.04) for _ in range(size)]
        after, ordered = self.link(size) if self.random.random() < 0.2 else ([], [None] * size)
        for row in range(size):
            self.note((number, row), [linked[row], own[row][1], extra_keys], [ordered[row]])
        options = self.options([] if type(after) is list else [after])
        return options.array(self.task, range(size), link, [given for given, _ in own], number=number, extra=extra)

    def futures(self):
        for number, handle in enumerate(self.handles):
            for row, future in enumerate(handle if isinstance(handle, farcall.Array) else [handle]):
                yield (number, row), future


class Trial:
    """One seed, through as many lives of the client as it takes."""

    def __init__(self, seed, folder, monkeypatch):
        self.seed, self.random = seed, Random(-seed)
        self.world = World(self.random, monkeypatch, mishaps=self.random.choice([0, 0.1]))
        self.journal = folder / f"{seed}.farcall" if seed % 2 else None
        self.habits = collections.defaultdict(lambda: self.random.choice([RAISES, CRASHES, FLAKY, FLAKY, *[None] * 96]))
        self.succeeded, self.seen, self.faults = set(), set(), []
        monkeypatch.setitem(sys.modules, "simulated", types.SimpleNamespace(call=self.call))

    def call(self, key, inputs):
        self.world.now += self.random.choice([0.0001] * 6 + [0.01, 0.01, 0.3])
        if not self.succeeded.issuperset(self.program.needs[key]):
            self.faults.append(f"{key} ran before what it needs had succeeded")
        if key in self.seen:
            self.faults.append(f"{key} ran again after it was recorded")
        if self.habits[key] == CRASHES:
            return self.world.child.crash()
        if self.random.random() < 0.05:
            self.world.child.slow()
        if self.habits[key] == RAISES or (self.habits[key] == FLAKY and key not in self.raised):
            self.raised.add(key)
            raise ValueError(key)
        self.succeeded.add(key)
        return compute(key, inputs)

    def live(self):
        """Returns whether the client lived to the end."""
        settings = ExecutorConfig("simulated", None, {}, (), self.journal, False, 1e9, {})
        run, self.raised = Run(settings, self.world.threads, self.world.clock), set()
        limits = {"concurrency": 2, "rate": "20/s"} if self.seed % 5 == 4 else {}
        self.program = Program(Random(self.seed), Submitter(run, SubmitterConfig(), None).options(**limits))
        run.mailbox.post(run.mailbox.shut)
        for _ in range(50_000):
            if self.random.random() < 0.6 and run.driver.turn(0) is None:
                assert not run.driver.aborted, self.seed
                run.close()
                assert all(tally.pending == 0 for tally in run.driver.completion.tallies), self.seed
                return True
            self.world.step()
            if self.journal and self.random.random() < 0.005:
                self.seen |= {key for key, future in self.program.futures() if future.done() and not future.exception()}
                self.world.kill_client()
                run._undo.close()
                return False
        raise AssertionError(f"seed {self.seed} never ends")

    def check(self):
        """Returns how many tasks were lost too often through no fault of their own."""
        assert self.faults == [], self.seed
        expected, unlucky = {}, 0

        def value(keys):
            return [expected[key] for key in keys] if type(keys) is list else keys and expected[keys]

        for key, future in self.program.futures():
            error = future.exception(0)
            if not all(need in expected for need in self.program.needs[key]):
                assert isinstance(error, farcall.DependencyFailed), (self.seed, key, error)
            elif isinstance(error, farcall.WorkerLost):
                unlucky += self.habits[key] != CRASHES
            elif self.habits[key] == RAISES:
                assert isinstance(error, ValueError) and error.args == (key,), (self.seed, key, error)
            else:
                assert self.habits[key] != CRASHES, (self.seed, key)
                expected[key] = compute(key, list(map(value, self.program.inputs[key])))
                assert future.result(0) == expected[key], (self.seed, key)
        if self.journal:
            recorded = [value for stage in farcall.read_journal(self.journal).values() for value in stage.values()]
            assert collections.Counter(recorded) == collections.Counter(expected.values()), self.seed
        return unlucky


SEEDS = range(*map(int, os.environ.get("SIMULATIONS", "0 50").split()))


@pytest.mark.parametrize(
    "seeds", [pytest.param(range(n, n + 25), marks=[pytest.mark.slow] if n else []) for n in SEEDS[::25]], ids=str
)
def test_each_task_ends_exactly_once_with_the_right_value(seeds, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.ERROR, "farcall")
    # The task can reach this whole process, so what the check of payloads remembers would count in its key.
    monkeypatch.setattr(sitecustomize, "check", len)
    unlucky = tasks = 0
    for seed in seeds:
        trial = Trial(seed, tmp_path, monkeypatch)
        while not trial.live():
            pass
        unlucky += trial.check()
        tasks += len(trial.program.needs)
    # Five losses in a row do happen.
    assert unlucky < tasks / 1000
