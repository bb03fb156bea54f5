"""farcall's form of each workload: untuned, through the public API, and the same on every back end."""

import functools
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


def submit_loop(submit, count, gather=lambda futures: [future.result() for future in futures]):
    return Contender(lambda: gather([submit(tasks.trivial, n) for n in range(count)]), successors(count), count)


def submit_loop_with_a_table(ex, entries, count=200):
    table = {f"key {n}": n for n in range(entries)}

    def look_up(n):
        return table["key 1"] + n

    return Contender(
        lambda: [f.result() for f in [ex.submit(look_up, n) for n in range(count)]], successors(count), count
    )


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
