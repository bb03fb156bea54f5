"""Runs contenders in turn, checks their results, and prints a row of the table."""

import contextlib
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil


class Contender(NamedTuple):
    run: Callable[[], Any]
    expected: Any
    # How many tasks one run does: slow peers get fewer, and are compared by rate.
    tasks: int = 1


def seconds_per_task(contender):
    gc.collect()
    _wait_for_quiet()
    start = time.perf_counter()
    result = contender.run()
    seconds = time.perf_counter() - start
    if result != contender.expected:
        raise SystemExit(f"wrong result: {str(result)[:200]}")
    return seconds / contender.tasks


def _wait_for_quiet():
    """An engine goes on freeing one contender's tasks for a while, which would count against the next."""
    deadline = time.monotonic() + 2
    while psutil.cpu_percent(0.05) > 25 and time.monotonic() < deadline:
        pass


def tuned(make, settings):
    """The quickest of a peer's forms."""
    forms = [make(setting) for setting in settings]
    return min(forms, key=_best_of_a_few) if len(forms) > 1 else forms[0]


def _best_of_a_few(form):
    first = seconds_per_task(form)
    return first if first * form.tasks > 1 else min(first, seconds_per_task(form), seconds_per_task(form))


class Table:
    def __init__(self, runs, scale, only=()):
        self.runs, self.scale, self._only = runs, scale, only

    def wants(self, workload):
        return not self._only or any(word.lower() in workload.lower() for word in self._only)

    def size(self, full):
        return max(20, int(full * self.scale))

    def measure(self, contenders):
        """Median seconds per task, after a run to warm up."""
        rounds = [[seconds_per_task(contender) for contender in contenders] for _ in range(self.runs + 1)]
        return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]

    def compare(self, workload, ours, peers, *, rates=True):
        """`peers` maps a name to a contender, or to its ideal seconds per task."""
        own, *others = self.measure([ours, *(peer for peer in peers.values() if isinstance(peer, Contender))])
        for name, peer in peers.items():
            self.show(workload, name, own, others.pop(0) if isinstance(peer, Contender) else peer, rates=rates)

    def alone(self, workload, ours, unit):
        self.row(workload, "", f"{_duration(self.measure([ours])[0])} {unit}")

    def show(self, workload, peer, own, theirs, *, rates):
        figure = _rate if rates else _duration
        self.row(workload, peer, figure(own), figure(theirs), _times(theirs / own))

    def row(self, *cells):
        print("| " + " | ".join([*cells, *[""] * (5 - len(cells))]) + " |", flush=True)

    @contextlib.contextmanager
    def started(self, engine, make, first_task):
        """Open an executor, and show how long its first result took."""
        start = time.perf_counter()
        with make() as executor:
            executor.submit(first_task, 0).result()
            self.row(f"Start-up on {engine}, to the first result", "", _duration(time.perf_counter() - start))
            yield executor


def _times(ratio):
    return f"{ratio:.3g}x" if ratio < 100 else f"{ratio:,.0f}x"


def _rate(seconds):
    return f"{float(f'{1 / seconds:.3g}'):,.0f}/s"


def _duration(seconds):
    if seconds < 1e-4:
        return f"{seconds * 1e6:.3g} µs"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"
