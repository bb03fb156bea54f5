"""Run an endless `map` and long tasks, with a journal, on workers that are killed, frozen or broken.

One worker and its child are never killed, because a process that keeps being replaced cannot show a leak.
Engines start only under scripts/loopback_only.py. The exit status is 1 if anything is lost, fails or grows.
"""

import argparse
import collections
import contextlib
import hashlib
import itertools
import logging
import os
import random
import re
import sqlite3
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from soak_pools import Dask, Dispy, Local, Ray

import farcall

from support.troubles import frozen

MIB = 1 << 20
TASK_SECONDS, BUFFER = 0.02, 64
LARGE_EVERY, LARGE_SIZE = 200, 3 * MIB // 2
LONGEST_SILENCE = 120
# How far the median of a figure may rise from the second quarter of the run to the last, by the figure's unit.
ALLOWED = {"MiB": 8, "files": 8, "processes": 4}
# In a shorter run, one restart of a worker fills much of a quarter.
SHORTEST_TREND = 60
STEP_SECONDS, RESPITE_SECONDS = 0.05, 2.5
FROZEN_SECONDS, BETWEEN_FREEZES = 50, 150


def payload(number):
    return number.to_bytes(8) * (LARGE_SIZE // 8 if number % LARGE_EVERY == 0 else 1)


def crash_if_broken():
    if os.environ.get("NODE_HEALTH") == "bad":
        os._exit(70)


def task(number):
    crash_if_broken()
    time.sleep(TASK_SECONDS)
    # The random part tells two runs of one task apart.
    return number, os.urandom(8), os.getpid(), payload(number)


def long_task(name, steps, folder):
    """Returns the sum of its steps, and in how many goes it took them."""
    crash_if_broken()
    step, total, goes = farcall.restore((0, name, 0))
    with open(Path(folder, "goes"), "a") as file:
        file.write(f"{name}:{step} {os.getpid()} {time.time()}\n")
    while step < steps:
        time.sleep(STEP_SECONDS)
        step, total = step + 1, total + step
        farcall.checkpoint((step, total, goes + 1))
    return total, goes + 1


class LongTasks(threading.Thread):
    """Keeps one running."""

    def __init__(self, executor, seconds, folder):
        super().__init__(daemon=True)
        self._executor, self._folder = executor.options(check_files=False), folder
        self._steps = int(seconds / STEP_SECONDS)
        self.stopping = False
        self.finished = self.resumed = 0
        self.errors = []

    def run(self):
        while not self.stopping:
            future = self._executor.submit(long_task, self.finished, self._steps, str(self._folder))
            if future.exception() or future.result()[0] != self.finished + sum(range(self._steps)):
                self.errors.append(future.exception() or "a wrong sum")
            else:
                self.resumed += future.result()[1] - 1
            self.finished += 1

    def children(self):
        return {int(pid) for _, pid, _ in self._goes()[-1:]}

    def needs_respite(self):
        """A task that is killed again and again before it can save is meant to fail."""
        match self._goes():
            case [*_, (before, _, _), (start, _, began)]:
                return start == before and time.time() < float(began) + RESPITE_SECONDS
        return False

    def _goes(self):
        return [line.split() for path in self._folder.glob("goes") for line in path.read_text().splitlines()]


class Consumer(threading.Thread):
    """Reads the results, in constant memory."""

    def __init__(self, executor):
        super().__init__(daemon=True)
        self._executor = executor
        self.stopping = False
        self.fed = self.read = self.wrong = 0
        self.error = None
        self.seen = hashlib.blake2b()
        self.recent_pids = collections.deque(maxlen=BUFFER)
        self.heard_at, self.longest_gap = time.monotonic(), 0.0

    def numbers(self):
        while not self.stopping:
            self.fed += 1
            yield self.fed - 1

    def run(self):
        try:
            for number, nonce, pid, data in self._executor.map(task, self.numbers(), buffersize=BUFFER):
                self.wrong += number != self.read or data != payload(number)
                self.read += 1
                self.seen.update(nonce)
                self.recent_pids.append(pid)
                now = time.monotonic()
                self.heard_at, self.longest_gap = now, max(self.longest_gap, now - self.heard_at)
        except Exception as error:
            self.error = error

    def is_working(self):
        return self.is_alive() and time.monotonic() < self.heard_at + LONGEST_SILENCE

    def children(self):
        return sorted(set(self.recent_pids.copy()))


def disk_use(folders, processes=()):
    """In MiB. Counts the nameless files that `processes` hold open, too."""
    paths = [Path(parent, name) for folder in folders for parent, _, names in os.walk(folder) for name in names]
    total = 0
    for path in paths:
        with contextlib.suppress(OSError):
            total += path.lstat().st_size
    for path in [path for process in processes for path in Path(f"/proc/{process.pid}/fd").iterdir()]:
        with contextlib.suppress(OSError):
            total += path.stat().st_size * (path.stat().st_nlink == 0)
    return total / MIB


def own_memory(process):
    """Without shared pages, such as those of Ray's object store."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def measure(pool, lasting, scratch):
    client, lasting = psutil.Process(), [process for process in lasting if process.is_running()]
    return {
        ("client memory", "MiB"): own_memory(client) / MIB,
        ("client open", "files"): client.num_fds(),
        ("client scratch", "MiB"): disk_use([scratch], [client]),
        ("workers' memory", "MiB"): sum(map(own_memory, lasting)) / MIB,
        ("workers' open", "files"): sum(process.num_fds() for process in lasting),
        # Local workers use the client's folder.
        ("workers' scratch", "MiB"): disk_use(pool.folders() or [scratch], lasting),
        ("all", "processes"): len(pool.pids()),
    }


def torment(pool, consumer, long_tasks, scratch, seconds, interval, rng):
    """Returns the faults by kind, and the samples of each figure."""
    while consumer.is_working() and len(consumer.children()) < 2:
        time.sleep(0.1)
    # Twice, to leave out what lives for one batch only.
    spared = pool.spared(consumer.children())
    time.sleep(1)
    lasting = [psutil.Process(pid) for pid in spared & pool.spared(consumer.children())]
    faults, samples = collections.Counter(), collections.defaultdict(list)
    kinds = itertools.cycle(["child", "child", "worker"] if pool.restart_second else ["child"])
    kind, due, end = next(kinds), time.monotonic(), time.monotonic() + seconds
    freezes_at, thaws_at = time.monotonic() + BETWEEN_FREEZES / 2, None
    with contextlib.ExitStack() as freeze:
        while (now := time.monotonic()) < end and consumer.is_working():
            with contextlib.suppress(psutil.Error, OSError):  # A process has just ended.
                for figure, value in measure(pool, lasting, scratch).items():
                    samples[figure].append(value)
            children = pool.pids().intersection([*consumer.children(), *long_tasks.children()])
            victims = sorted(children - spared - pool.spared([]))
            if thaws_at and now > thaws_at:
                freeze.close()
                pool.thawed()
                thaws_at = None
            elif victims and now > freezes_at:
                freeze.enter_context(frozen(*pool.second(rng.choice(victims))))
                faults["freeze"] += 1
                freezes_at, thaws_at = now + BETWEEN_FREEZES, now + FROZEN_SECONDS
            elif victims and now >= due and not (thaws_at or long_tasks.needs_respite()):
                if kind == "worker":
                    pool.restart_second()
                else:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        psutil.Process(rng.choice(victims)).kill()
                faults[kind] += 1
                kind, due = next(kinds), time.monotonic() + interval * rng.uniform(0.5, 1.5)
            time.sleep(min(1, seconds / 40) * rng.uniform(0.5, 1.5))
    return faults, samples


def audit(journal, consumer):
    """Yields the breaches that the journal shows."""
    with contextlib.closing(sqlite3.connect(journal)) as database:
        runs = database.execute("SELECT start, count FROM calls WHERE cells NOTNULL AND name = 'task'").fetchall()
    times = collections.Counter(row for start, count in runs for row in range(start, start + count))
    missing, twice = sum(row not in times for row in range(consumer.fed)), sum(n > 1 for n in times.values())
    print(f"journal: {len(times):,} results, {missing} missing, {twice} recorded twice")
    if missing or twice:
        yield "the journal does not hold each result once"
        return
    recorded = hashlib.blake2b()
    for _, nonce, _, _ in farcall.read_journal(journal)["task"].values():
        recorded.update(nonce)
    if recorded.digest() != consumer.seen.digest():
        yield "the journal's values are not those that were seen"


def growth(samples):
    """Yields the figures that are not flat."""
    print(f"{'':26}{'2nd quarter':>12}{'last quarter':>14}{'peak':>8}")
    for (name, unit), values in samples.items():
        quarter = max(1, len(values) // 4)
        early, late = statistics.median(values[quarter : 2 * quarter] or values), statistics.median(values[-quarter:])
        print(f"{f'{name}, {unit}':26}{early:12.1f}{late:14.1f}{max(values):8.1f}")
        if late > early + ALLOWED[unit]:
            yield f"{name} grew by {late - early:.1f} {unit}"


def count_workers_set_aside():
    """Gives a list that grows with each such warning. Other warnings are dropped."""
    found = []

    def note(record):
        found.extend(re.findall("set aside", record.getMessage()))
        return record.levelno >= logging.ERROR

    logging.getLogger("farcall").addFilter(note)
    return found


def main():
    pools = {"local": Local, "dask": Dask, "ray": Ray, "dispy": Dispy}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=pools)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--interval", type=float, default=3, help="mean seconds between faults")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.backend != "local" and not os.environ.get("LOOPBACK_ONLY"):
        parser.error("run this under scripts/loopback_only.py")
    asides = count_workers_set_aside()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="soak-")))
        pool, journal, scratch = pools[args.backend](stack), folder / "soak.farcall", folder / "scratch"
        scratch.mkdir()
        os.environ["FARCALL_SCRATCH"] = str(scratch)
        with farcall.Executor(pool.url, journal=journal, progress=False, **pool.options) as executor:
            del os.environ["FARCALL_SCRATCH"]
            consumer = Consumer(executor)
            long_tasks = LongTasks(executor.options(resources=pool.long_request), min(30, args.seconds / 4), folder)
            consumer.start()
            long_tasks.start()
            try:
                rng = random.Random(args.seed)
                faults, samples = torment(pool, consumer, long_tasks, scratch, args.seconds, args.interval, rng)
            finally:
                consumer.stopping = long_tasks.stopping = True
            for thread in consumer, long_tasks:
                thread.join(LONGEST_SILENCE)
                if thread.is_alive():
                    sys.exit(f"BREACH: stuck after {consumer.read:,} results")
        print(f"{args.backend}, {args.seconds:g} s: killed {faults['child']} children and {faults['worker']} workers")
        print(f"frozen {faults['freeze']} times; {len(asides)} workers set aside")
        print(f"long tasks: {long_tasks.finished} finished, which went on from {long_tasks.resumed} checkpoints")
        print(f"tasks: {consumer.fed:,} given, {consumer.read:,} read, {consumer.wrong} wrong")
        print(f"longest wait for a result: {consumer.longest_gap:.1f} s")
        breaches = [*audit(journal, consumer), *(growth(samples) if args.seconds >= SHORTEST_TREND else ())]
    if consumer.error or consumer.wrong or consumer.read != consumer.fed:
        breaches.append(f"results were lost or wrong ({consumer.error!r})")
    breaches += [f"a long task failed: {error}" for error in long_tasks.errors]
    if pool.has_broken_node and not asides:
        breaches.append("the broken worker was never set aside")
    if faults.total() < args.seconds / args.interval / 10:
        breaches.append("too few faults: killed workers did not come back")
    for breach in breaches:
        print(f"BREACH: {breach}")
    return 1 if breaches else 0


if __name__ == "__main__":
    sys.exit(main())
