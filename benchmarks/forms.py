"""The forms of each workload. farcall's is untuned, uses the public API, and is the same on every back end."""

import functools
import itertools
import math
import pickle
import subprocess
import sys
from pathlib import Path

import tasks
from timing import Contender

import farcall


def successors(count):
    return list(range(1, count + 1))


def array(ex, count, task=tasks.trivial, **keywords):
    return Contender(lambda: list(ex.array(task, range(count), **keywords).results()), successors(count), count)


def array_of_configs(ex, count):
    configs = [{"n": n, "lr": 1 / (n + 1), "depth": n % 8, "optimizer": "adam"} for n in range(count)]
    return Contender(lambda: list(ex.array(tasks.configured, configs).results()), successors(count), count)


def array_by_hand(cluster, count, parts):
    def run():
        batches = [cluster.submit(tasks.by_hand, span.start, span.stop) for span in _split(range(count), parts)]
        return [value for data in cluster.gather(batches) for value in pickle.loads(data)]

    return Contender(run, successors(count), count)


def map_by_hand(cluster, parts):
    """A `map` by hand-made batches, which go both ways as bytes. Each is unpacked as soon as it is its turn."""

    def map(task, rows):
        batches = [cluster.submit(tasks.map_packed, pickle.dumps((task, some))) for some in _split(rows, parts)]
        return itertools.chain.from_iterable(pickle.loads(*cluster.gather([batch])) for batch in batches)

    return map


def _split(rows, parts):
    size = math.ceil(len(rows) / parts)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def joblib_map(task, *columns, **options):
    import joblib

    return joblib.Parallel(2, **options)(joblib.delayed(task)(*row) for row in zip(*columns, strict=True))


def optimiser(map, rounds):
    """Each round's arguments come from the last one's results."""

    def run():
        best = 0
        for _ in range(rounds):
            best = max(map(tasks.spin, [best] * 8, [0.0005] * 8))
        return best

    return Contender(run, rounds, rounds)


def small_dicts(map, rows):
    expected = [tasks.rescore(row)["name"] for row in rows]
    return Contender(lambda: [row["name"] for row in map(tasks.rescore, rows)], expected)


def large_results(map, length):
    return Contender(lambda: [data[-1] for data in map(tasks.filled, range(20), [length] * 20)], list(range(20)))


def data_frames(map, frames):
    expected = [tasks.with_a_column(frame).z.iloc[-1] for frame in frames]
    return Contender(lambda: [frame.z.iloc[-1] for frame in map(tasks.with_a_column, frames)], expected)


def submit_loop(submit, count, gather=lambda futures: [future.result() for future in futures], task=tasks.trivial):
    return Contender(lambda: gather([submit(task, n) for n in range(count)]), successors(count), count)


def one_at_a_time(submit, count, result=lambda future: future.result()):
    return Contender(lambda: [result(submit(tasks.trivial, n)) for n in range(count)], successors(count), count)


def chain(ex, count):
    def run():
        return functools.reduce(lambda last, _: ex.submit(tasks.trivial, last), range(count), 0).result()

    return Contender(run, count, count)


def windows(ex, count):
    """Only the second array is timed."""
    a, i = ex.array(abs, range(count)), farcall.index(count)
    expected = [sum(range(max(0, n - 2), n + 1)) for n in range(count)]
    return Contender(lambda: list(ex.array(sum, a[i - 2 : i + 1]).results()), expected, count)


def script(name, *args):
    command = [sys.executable, Path(__file__).with_name(name), *map(str, args)]
    return Contender(lambda: subprocess.check_output(command, text=True), "right\n")


def eight_sets(stage, count, collect=list):
    records, expected = tasks.eight_sets(count)
    return Contender(lambda: tasks.run_eight_sets(records, stage, collect), expected, sum(map(len, records.values())))


def eight_arrays(ex, count):
    return eight_sets(lambda *columns: ex.array(tasks.step, *columns), count, lambda array: list(array.results()))


def one_millisecond(table, ex, engine):
    if table.wants(workload := f"1 ms tasks, {engine}"):
        table.compare(workload, array(ex, table.size(10_000), tasks.spin), {"ideal": 0.001 / 2})


def given_an_array(table, run):
    """`run(data)` does 20 tasks. Each run gets new content, so that nobody gains from an earlier one."""
    import numpy

    data = numpy.ones(table.size(10_000_000))
    expected = [tasks.sample(n, data) for n in range(20)]

    def run_on_new_data():
        data[-1] += len(data) > 20
        return run(data.view())

    return Contender(run_on_new_data, expected)
