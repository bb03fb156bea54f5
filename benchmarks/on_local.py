"""The local back end beside the standard pool and joblib."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import forms
import tasks
from timing import Contender, tuned

import farcall

MATERN_POINTS, MATERN_SCRIPTS = 7000, ("matern_by_farcall.py", "matern_by_hand.py")


def run(table):
    with (
        table.started("local", lambda: farcall.Executor("local", workers=2, progress=False), tasks.trivial) as ex,
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool,
    ):
        count = table.size(10**6)
        chunk_sizes = [max(1, count // parts) for parts in (400, 100, 20, 4)]

        def mapped(run):
            return lambda size: Contender(lambda: list(run(size)), forms.successors(count), count)

        if table.wants(workload := "Array of 10^6 trivial tasks, local"):
            by_joblib = mapped(lambda size: forms.joblib_map(tasks.trivial, range(count), batch_size=size))
            by_pool = mapped(lambda size: pool.map(tasks.trivial, range(count), chunksize=size))
            peers = {
                "joblib, tuned": tuned(by_joblib, ["auto", chunk_sizes[0]]),
                "`ProcessPoolExecutor.map`, tuned": tuned(by_pool, chunk_sizes),
            }
            table.compare(workload, forms.array(ex, count), peers)
        if table.wants(workload := "10^6 calls of a small object's method, local"):
            method = tasks.Record(0, 1).add
            peer = tuned(mapped(lambda size: pool.map(method, range(count), chunksize=size)), chunk_sizes)
            table.compare(workload, forms.array(ex, count, method), {"`ProcessPoolExecutor.map`, tuned": peer})
        if table.wants(workload := "A chain of submits, local"):
            table.alone(workload, forms.chain(ex, table.size(10_000)), "a link")
        if table.wants(workload := "Slices `a[i - 2 : i + 1]`, local"):
            table.alone(workload, forms.windows(ex, table.size(200_000)), "a row")
        forms.one_millisecond(table, ex, "local")
        if table.wants(workload := "100,000 trivial tasks, then eight of 1 s"):
            quick, seconds = table.size(100_000), min(1, 10 * table.scale)
            ours = forms.array(ex, quick + 8, tasks.slow_tail, quick=quick, seconds=seconds)._replace(tasks=1)
            table.compare(workload, ours, {"ideal": 4 * seconds}, rates=False)
        if table.wants(workload := "20 tasks, one 80 MB array as a keyword"):
            ours = forms.given_an_array(
                table, lambda data: list(ex.array(tasks.sample, range(20), data=data).results())
            )
            theirs = forms.given_an_array(table, lambda data: forms.joblib_map(tasks.sample, range(20), [data] * 20))
            table.compare(workload, ours, {"joblib": theirs}, rates=False)
    if table.wants(workload := "The Matérn example, from start to end"):
        ours, theirs = (forms.script(name, table.size(MATERN_POINTS) // 20 * 20) for name in MATERN_SCRIPTS)
        table.compare(workload, ours, {"a module of its own, under the standard pool": theirs}, rates=False)
