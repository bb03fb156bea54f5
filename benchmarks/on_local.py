"""The local back end beside the standard pool and joblib."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import forms
import joblib
import tasks
from timing import Contender, tuned

import farcall


def run(table):
    with (
        table.started("local", lambda: farcall.Executor("local", workers=2, progress=False), tasks.trivial) as ex,
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool,
    ):
        count = table.size(10**6)
        chunk_sizes = [max(1, count // parts) for parts in (400, 100, 20, 4)]

        def with_joblib(task, *columns, **options):
            return joblib.Parallel(2, **options)(joblib.delayed(task)(*row) for row in zip(*columns, strict=True))

        def mapped(run):
            return lambda size: Contender(lambda: list(run(size)), forms.successors(count), count)

        if table.wants(workload := "Array of 10^6 trivial tasks, local"):
            by_joblib = mapped(lambda size: with_joblib(tasks.trivial, range(count), batch_size=size))
            by_pool = mapped(lambda size: pool.map(tasks.trivial, range(count), chunksize=size))
            peers = {
                "joblib, tuned": (tuned(by_joblib, ["auto", chunk_sizes[0]]), 3),
                "`ProcessPoolExecutor.map`, tuned": (tuned(by_pool, chunk_sizes), 0.8),
            }
            table.compare(workload, forms.array(ex, count), peers)
        if table.wants(workload := "A loop of `submit`, local"):
            ours, theirs = (forms.submit_loop(executor.submit, table.size(20_000)) for executor in (ex, pool))
            table.compare(workload, ours, {"`ProcessPoolExecutor`": (theirs, 2)})
        if table.wants(workload := "Eight sets, 10^6 tasks, local"):

            def staged(size):
                return forms.eight_sets(lambda *columns: with_joblib(tasks.step, *columns, batch_size=size), count)

            peer = tuned(staged, ["auto", chunk_sizes[0]])
            table.compare(workload, forms.eight_arrays(ex, count), {"joblib, tuned, stage by stage": (peer, 3)})
        forms.one_millisecond(table, ex, "local")
        if table.wants(workload := "100,000 trivial tasks, then eight of 1 s"):
            quick, seconds = table.size(100_000), min(1, 10 * table.scale)
            ours = forms.array(ex, quick + 8, tasks.slow_tail, quick=quick, seconds=seconds)._replace(tasks=1)
            table.compare(workload, ours, {"ideal": (4 * seconds, 1 / 1.3)}, rates=False)
        if table.wants(workload := "One task at a time, local"):
            ours, theirs = (forms.one_at_a_time(executor.submit, table.size(2000)) for executor in (ex, pool))
            table.compare(workload, ours, {"`ProcessPoolExecutor`": (theirs, 0.5)}, rates=False)
        if table.wants(workload := "20 tasks, one 80 MB array as a keyword"):
            ours = forms.given_an_array(
                table, lambda data: list(ex.array(tasks.sample, range(20), data=data).results())
            )
            theirs = forms.given_an_array(table, lambda data: with_joblib(tasks.sample, range(20), [data] * 20))
            table.compare(workload, ours, {"joblib": (theirs, 1 / 1.5)}, rates=False)
        if table.wants(workload := "Journal on, 10^6 trivial tasks"):
            with (
                tempfile.TemporaryDirectory() as folder,
                farcall.Executor("local", workers=2, journal=f"{folder}/run.farcall", progress=False) as recording,
            ):
                # A run never reuses its own results, so each round computes and records everything.
                table.compare(workload, forms.array(recording, count), {"journal off": (forms.array(ex, count), 0.7)})
