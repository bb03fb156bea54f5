"""Run an endless `map` with a journal while its workers are killed, and check that nothing is lost or grows.

One worker and its child are never killed, because a process that keeps being replaced cannot show a leak.
Dask and dispy start only under scripts/loopback_only.py. The exit status is 1 after a breach.
"""

import argparse
import collections
import contextlib
import hashlib
import itertools
import logging
import os
import random
import sqlite3
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

import farcall

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

MIB = 1 << 20
TASK_SECONDS, BUFFER = 0.02, 64
LARGE_EVERY, LARGE_SIZE = 200, 3 * MIB // 2
LONGEST_SILENCE = 120
# How far the median of a figure may rise from the second quarter of the run to the last, by the figure's unit.
ALLOWED = {"MiB": 8, "files": 8, "processes": 4}
# Dask's profiles, logs and samples are bounded, but take up to an hour to fill, which looks like a leak.
SHORT_HISTORIES = {
    "DASK_DISTRIBUTED__ADMIN__LOW_LEVEL_LOG_LENGTH": "20",
    "DASK_DISTRIBUTED__ADMIN__LOG_LENGTH": "20",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__LOG_LENGTH": "20",
}


def payload(number):
    return number.to_bytes(8) * (LARGE_SIZE // 8 if number % LARGE_EVERY == 0 else 1)


def task(number):
    time.sleep(TASK_SECONDS)
    # The random part tells two runs of one task apart.
    return number, os.urandom(8), os.getpid(), payload(number)


class Local:
    url, options = "local", {"workers": 2}
    restart_second = None

    def __init__(self, stack):
        pass

    def pids(self):
        return {child.pid for child in psutil.Process().children(recursive=True)}

    def spared(self, children):
        return set(children[:1])

    def folders(self):
        return []


class Dask(Local):
    def __init__(self, stack):
        from support.dask import cluster

        self._cluster = stack.enter_context(cluster(2, env=SHORT_HISTORIES))
        self.url, self.options = self._cluster.url, {}

    def spared(self, children):
        first = psutil.Process(self._cluster.workers[0].pid)
        return {self._cluster.scheduler.pid, first.pid, *(child.pid for child in first.children(recursive=True))}

    def folders(self):
        return [worker.scratch for worker in self._cluster.workers[:2]]

    def restart_second(self):
        self._cluster.kill(self._cluster.workers[-1])
        # As on the same machine, where the next worker removes what a killed one left.
        self._cluster.add_worker(env={"FARCALL_SCRATCH": str(self._cluster.workers[1].scratch)})


class Dispy(Local):
    def __init__(self, stack):
        from support.dispy import SECRET, dispy_nodes

        self._nodes = stack.enter_context(dispy_nodes(2))
        self.url, self.options = self._nodes.url, {"secret": SECRET}

    def pids(self):
        return super().pids().union(*(node.processes() for node in self._nodes))

    def spared(self, children):
        return {self._nodes[0].process.pid, *self._nodes[0].processes()}

    def folders(self):
        return [node.folder for node in self._nodes]

    def restart_second(self):
        self._nodes[1].kill()
        self._nodes[1].start()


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


def measure(pool, lasting, scratch):
    client = psutil.Process()
    return {
        ("client memory", "MiB"): client.memory_info().rss / MIB,
        ("client open", "files"): client.num_fds(),
        ("client scratch", "MiB"): disk_use([scratch], [client]),
        ("workers' memory", "MiB"): sum(process.memory_info().rss for process in lasting) / MIB,
        ("workers' open", "files"): sum(process.num_fds() for process in lasting),
        # Local workers use the client's folder.
        ("workers' scratch", "MiB"): disk_use(pool.folders() or [scratch], lasting),
        ("all", "processes"): len(pool.pids()),
    }


def torment(pool, consumer, scratch, seconds, interval, rng):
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
    while time.monotonic() < end and consumer.is_working():
        for figure, value in measure(pool, lasting, scratch).items():
            samples[figure].append(value)
        if time.monotonic() >= due and (victims := pool.pids().intersection(consumer.children()) - spared):
            if kind == "worker":
                pool.restart_second()
            else:
                with contextlib.suppress(psutil.NoSuchProcess):
                    psutil.Process(victims.pop()).kill()
            faults[kind] += 1
            kind, due = next(kinds), time.monotonic() + interval * rng.uniform(0.5, 1.5)
        time.sleep(min(1, seconds / 40) * rng.uniform(0.5, 1.5))
    return faults, samples


def audit(journal, consumer):
    """Yields the breaches that the journal shows."""
    with contextlib.closing(sqlite3.connect(journal)) as database:
        runs = database.execute("SELECT start, count FROM calls WHERE cells IS NOT NULL").fetchall()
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


def main():
    pools = {"local": Local, "dask": Dask, "dispy": Dispy}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=pools)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--interval", type=float, default=3, help="mean seconds between faults")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.backend != "local" and not os.environ.get("LOOPBACK_ONLY"):
        parser.error("run this under scripts/loopback_only.py")
    logging.getLogger("farcall").setLevel(logging.ERROR)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="soak-")))
        pool, journal, scratch = pools[args.backend](stack), folder / "soak.farcall", folder / "scratch"
        scratch.mkdir()
        os.environ["FARCALL_SCRATCH"] = str(scratch)
        with farcall.Executor(pool.url, journal=journal, progress=False, **pool.options) as executor:
            del os.environ["FARCALL_SCRATCH"]
            consumer = Consumer(executor)
            consumer.start()
            try:
                faults, samples = torment(
                    pool, consumer, scratch, args.seconds, args.interval, random.Random(args.seed)
                )
            finally:
                consumer.stopping = True
            consumer.join(LONGEST_SILENCE)
            if consumer.is_alive():
                sys.exit(f"BREACH: stuck after {consumer.read:,} results")
        print(f"{args.backend}, {args.seconds:g} s: killed {faults['child']} children and {faults['worker']} workers")
        print(f"tasks: {consumer.fed:,} given, {consumer.read:,} read, {consumer.wrong} wrong")
        print(f"longest wait for a result: {consumer.longest_gap:.1f} s")
        breaches = [*audit(journal, consumer), *growth(samples)]
    if consumer.error or consumer.wrong or consumer.read != consumer.fed:
        breaches.append(f"results were lost or wrong ({consumer.error!r})")
    if faults.total() < args.seconds / args.interval / 10:
        breaches.append("too few faults: killed workers did not come back")
    for breach in breaches:
        print(f"BREACH: {breach}")
    return 1 if breaches else 0


if __name__ == "__main__":
    sys.exit(main())
